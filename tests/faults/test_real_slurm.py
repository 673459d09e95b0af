"""The script and the commands in the docs, as they stand there, under SLURM's own daemons."""

import re
import shlex
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.faults import slurm
from tests.faults.job import TRAPPED
from tests.launch.distributed.support import Team, assert_alike, plain_job
from tests.support.training import Trained, assert_identical, small_job, train, write_config
from tui_trainer.run.events import Segment, StateChanged

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

DOCS = Path(__file__).parents[2] / "docs"
# It saves only when it is signalled: a new best would be saved too.
PACED = small_job(
    callbacks={"paced": f"{TRAPPED}:Paced"},
    train={"steps": 400},
    checkpoint={"every_epochs": None},
    evaluation={"every_epochs": 999},
)


@pytest.fixture
def cluster(tmp_path):
    if why := slurm.obstacle():
        pytest.skip(why)
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # short, as the path of a socket must be
        cluster = slurm.Cluster(Path(folder).resolve())
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.end()
            for output in tmp_path.glob("slurm-*.out"):
                print(output.name, output.read_text(), sep="\n")


@pytest.fixture
def script():
    """Its jobs train too slowly to finish, until the file `paced` goes."""
    Path("paced").touch()
    Path("train.sh").write_text(in_docs("slurm.md", r"```bash\n(.*?)```"))
    write_config(PACED | {"seed": "${env:SLURM_ARRAY_TASK_ID,0}"}, "cfg.yaml")
    return "train.sh"


def in_docs(page, pattern):
    return re.search(pattern, (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)[1]


class BatchJob(Trained):
    def __init__(self, cluster, name):
        self._cluster, self.name = cluster, name
        self.wait_until(JobState="RUNNING")  # only then has a task of an array its own id
        self.id = cluster.job(name)["JobId"]
        super().__init__(f"runs/train-{self.id}")

    def wait_until(self, **fields):
        self._cluster.wait_for(lambda: fields.items() <= self._cluster.job(self.name).items(), fields)

    def wait_until_training(self, restarts):
        self.wait_until(JobState="RUNNING", Restarts=str(restarts))
        self._cluster.wait_for(Path(f"training-{self.id}-{restarts}").exists, f"job {self.name} to train")

    def limit(self, minutes):
        self._cluster.ask("scontrol", "update", f"JobId={self.name}", f"TimeLimit={minutes}")

    def hold_its_save(self):
        Path(f"hold-save-{self.id}").touch()

    def wait_until_held(self):
        self._cluster.wait_for(Path(f"held-save-{self.id}").exists, f"job {self.name} to be signalled")

    def release(self):
        Path(f"hold-save-{self.id}").unlink()
        Path(f"held-save-{self.id}").unlink()

    def assert_saved_at_each_sigterm(self, times):
        left = [state for state in self.events(StateChanged) if state.state == "interrupted"]
        assert [state.exit_code for state in left] == [143] * times
        resumed = [segment.step for segment in self.events(Segment) if segment.cause == "resume"]
        assert resumed == [state.step for state in left]


def end_the_slots(*jobs):
    """With five minutes left, the script's `--signal` is due. SLURM looks at that every 30 seconds."""
    for job in jobs:
        job.hold_its_save()
        job.limit(5)
    for job in jobs:
        job.wait_until_held()
        job.limit(240)  # for its next slot
        job.release()


def test_jobs_are_signalled_save_are_requeued_and_finish_as_if_unbroken(cluster, script, tmp_path):
    """One task, two tasks and an array, side by side because each has to wait for SLURM's clock."""
    one = BatchJob(cluster, cluster.submit(script))
    two = BatchJob(cluster, cluster.submit("--ntasks-per-node=2", "--gpus-per-node=2", script))
    array = cluster.submit("--array=1-2", script)
    sibling, last = (BatchJob(cluster, f"{array}_{index}") for index in (1, 2))
    assert last.id == array  # so its id alone would mean its sibling too
    for job in (one, two, sibling, last):
        job.wait_until_training(restarts=0)
    end_the_slots(one, two, last)
    one.wait_until_training(restarts=1)
    end_the_slots(one)  # the signal comes in every slot
    Path("paced").unlink()

    for job, restarts in {sibling: 0, two: 1, last: 1, one: 2}.items():
        job.wait_until(JobState="COMPLETED", ExitCode="0:0", Restarts=str(restarts))
        job.assert_saved_at_each_sigterm(restarts)
    for seed, job in enumerate([one, sibling, last]):
        assert_identical(job, train(PACED, f"seed={seed}", run_dir=f"unbroken-{seed}"))
    with closing(Team(2, tmp_path)) as team:
        assert_identical(two, team.train(PACED, "seed=0", run_dir="unbroken-on-two"))


def test_a_job_saves_and_returns_after_pre_emption_but_not_after_scancel(cluster, script):
    job = BatchJob(cluster, cluster.submit(script))
    job.wait_until_training(restarts=0)
    cluster.submit("--partition=urgent", "--exclusive", "--wrap=true")
    job.wait_until_training(restarts=1)
    job.assert_saved_at_each_sigterm(1)

    cluster.ask("scancel", "--signal=USR1", job.name)
    cluster.wait_for(lambda: ("save", True) in [answer[:2] for answer in job.answers()], "the save")
    assert job.status.state == "running"

    job.hold_its_save()
    cluster.ask("scancel", job.name)
    job.wait_until_held()
    output = Path(f"slurm-{job.id}.out")
    cluster.wait_for(lambda: output.read_text().count("forcing job termination") == 2, "srun's own SIGTERM")
    job.release()
    job.wait_until(JobState="CANCELLED", Restarts="1")
    assert (job.status.exit_code, job.checkpoint()["step"]) == (143, job.status.step)


def test_in_an_interactive_shell_a_command_is_alone_and_tasks_of_srun_join(cluster, terminal):
    write_config(plain_job(4))
    typed = """
        [ "$SLURM_PROCID" = 0 ] || exit 0  # only the first task has the terminal
        export MASTER_ADDR=$(hostname)
        tui-trainer job.yaml --headless --run-dir alone data.batch_size=8 < /dev/null
        srun --overlap tui-trainer job.yaml --run-dir joined
    """
    Path("typed.sh").write_text(typed)
    variables = [f"{name}={cluster.env[name]}" for name in ("PATH", "SLURM_CONF")]
    terminal.run("srun", "--ntasks=2", "--pty", "bash", "-e", "typed.sh", program=("env", *variables))
    assert terminal.exit_code() == 0, terminal.text
    assert_alike(Trained("joined"), Trained("alone"))


def test_independent_tasks_each_get_a_gpu_and_a_run(cluster):
    write_config(small_job(callbacks={"gpus": f"{TRAPPED}:PrintsItsGpus"}))
    cluster.ask(*shlex.split(in_docs("distributed.md", r"\n(srun --ntasks.*?)\n")))
    runs = [Trained(path) for path in Path("runs/small").iterdir()]
    assert all(run.status.state == "finished" for run in runs)
    assert sorted(run.folder.read_identity().seed for run in runs) == [0, 1]
    assert sorted(re.search(r"GPUs: (.*)", run.log)[1] for run in runs) == ["0", "1"]
