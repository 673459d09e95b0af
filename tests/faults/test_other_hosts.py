"""Real runs that take each fallback for what only Linux has."""

import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

import tui_trainer
from tests.faults.job import RUN, wait_until_gone
from tests.support.process import PATIENCE_SECONDS, wait_for, wait_for_status
from tests.support.training import Trained, assert_identical, small_job, train, write_config
from tui_trainer.run.events import System

ELSEWHERE = (sys.executable, str(Path(__file__).with_name("elsewhere.py")))
LINUX_ONLY = r"/proc/|/sys/fs|prctl|sched_[gs]etaffinity|F_SETPIPE_SZ|TCP_KEEPIDLE|sys\.platform"

OWN_DATA = """
import multiprocessing, random
import torch
from neighbour import label

class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        with open("started-by", "a") as file:
            print(multiprocessing.get_start_method(), file=file)
        return torch.randn(4) + random.random(), label(index)

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Points()[index] for index in range(9))

def collate(samples):
    return torch.utils.data.default_collate(samples)
"""


def workers_of(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline())]


def test_what_only_linux_has_stands_in_one_file():
    source = Path(tui_trainer.__file__).parent
    files = [file for file in source.rglob("*.py") if re.search(LINUX_ONLY, file.read_text(encoding="utf-8"))]
    assert files == [source / "run" / "linux.py"]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "file"), [("spawn", "data.py"), ("forkserver", "types.py")])
def test_workers_that_are_not_forked_load_the_users_own_data_alike(cli, method, file):
    """The name `types` is taken, so that file is imported under an alias."""
    Path("project").mkdir()
    Path("project", file).write_text(OWN_DATA)
    Path("project/neighbour.py").write_text("def label(index):\n    return index % 3\n")
    data = {"train": f"{file}:Points", "val": f"{file}:Stream", "collate": f"{file}:collate"}
    data |= {"sampler": "Balanced", "batch_size": 4, "workers": 1}
    config = write_config(small_job(data=data, train={"epochs": 2}), "project/job.yaml")
    cli.run(config, program=ELSEWHERE, env=os.environ | {"START_METHOD": method})
    assert set(Path("started-by").read_text().split()) == {method}
    assert_identical(Trained(RUN), train(config, run_dir="forked"))


@pytest.mark.slow
def test_data_that_a_spawned_worker_cannot_be_sent_is_refused_with_the_way_out(cli):
    Path("data.py").write_text(
        "class Collate:\n    def __init__(self):\n        self.own = lambda samples: samples\n\n"
        "    def __call__(self, samples):\n        return self.own(samples)\n"
    )
    config = small_job()
    config["data"] |= {"collate": {"_target_": "data.py:Collate"}, "workers": 1}
    done = cli.run(write_config(config), program=ELSEWHERE, code=None)
    assert done.returncode and "data.workers=0" in done.stderr and "lambda" in done.stderr, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_group_spares_a_worker_that_is_still_starting(job, cli, number):
    process = cli.start("job.yaml", "data.workers=1", program=ELSEWHERE)
    wait_for(lambda: workers_of(process), "a worker")
    children = psutil.Process(process.pid).children()
    os.killpg(process.pid, number)
    _, errors = process.communicate(timeout=PATIENCE_SECONDS)
    assert (process.returncode, errors) == (128 + number, "")
    wait_until_gone(*children)


@pytest.mark.slow
def test_a_run_reads_its_host_is_rescued_when_moved_and_leaves_no_worker_when_killed(job, cli):
    process = job.start("data.workers=1", "log.system=true", program=ELSEWHERE)
    reading = wait_for(lambda: job.events(System))[0]
    assert (reading.cpu_count, reading.memory_total) == (psutil.cpu_count(), psutil.virtual_memory().total)

    Path(RUN).rename("moved")
    rescued = Trained(f"{RUN}.rescued")
    step = wait_for_status(rescued.path, lambda status: "folder" in status.alerts).step
    wait_for_status(rescued.path, lambda status: status.step > step + 15)

    children = psutil.Process(process.pid).children()
    assert workers_of(process)
    process.kill()
    wait_until_gone(*children)


@pytest.mark.slow
def test_the_dashboard_detaches(job, terminal):
    terminal.run("job.yaml", "data.workers=1", program=ELSEWHERE)
    terminal.wait_for(r"\A running ")
    trainer = job.wait_until_training()
    terminal.press("d")
    assert terminal.exit_code() == 0
    job.assert_goes_on()
    children = trainer.children()
    trainer.terminate()
    wait_until_gone(trainer, *children)
    job.assert_saved_where_it_left()
