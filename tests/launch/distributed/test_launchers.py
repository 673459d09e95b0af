"""Torchrun and srun, on loopback."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from tests.launch.distributed.support import (
    TORCHRUN,
    assert_alike,
    endless_job,
    free_port,
    notes,
    part,
    plain_job,
    wait_until_gone,
)
from tests.support.process import wait_for, wait_for_status
from tests.support.training import Trained, assert_identical, small_job, train, write_config
from tui_trainer.run.placement import Placement

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, torch
from tui_trainer import fit

model = torch.nn.Linear(4, 3)  # not seeded, so it differs by rank
for name in ("first", "second"):
    result = fit([sys.argv[1], {"model": model}], run_dir=name)
torch.save([result.state, result.step, model.state_dict()], f"result-{os.environ['RANK']}.pt")
"""


def srun(cli, words_by_task, **variables):
    """Returns each task's exit code and all that it printed."""
    tasks = []
    for task, words in enumerate(words_by_task):
        own = {"PROCID": task, "LOCALID": task, "NTASKS": 2, "STEP_NUM_TASKS": 2, "JOB_ID": 7, "STEP_ID": 0}
        env = {name: value for name, value in os.environ.items() if not name.startswith("MASTER_")}
        env |= {f"SLURM_{name}": str(value) for name, value in own.items()}
        tasks.append(cli.start(*words, env=env | {name: str(value) for name, value in variables.items()}))
    outputs = ["".join(task.communicate(timeout=240)) for task in tasks]
    return [task.returncode for task in tasks], outputs


def test_srun_tasks_are_one_job_with_master_addr(cli):
    command, meeting = [write_config(plain_job(4))], {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    codes, outputs = srun(cli, [command] * 2, **meeting)
    assert codes == [0, 0], outputs
    assert [path.name for path in Path("runs/small").iterdir()] == ["001"]
    assert_alike(Trained("runs/small/001"), train(plain_job(8), run_dir="alone"))

    codes, outputs = srun(cli, [command] * 2, **meeting)
    assert codes == [0, 0] and "Nothing was trained" in outputs[0] and not outputs[1]


def test_srun_tasks_never_become_one_job_by_accident(cli):
    commands = [[write_config(plain_job(4)), "seed=${env:SLURM_PROCID}"]] * 2
    codes, outputs = srun(cli, commands, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    assert codes == [2, 2] and "seed is 0 on rank 0 and 1 on rank 1" in outputs[0]
    assert not Path("runs").exists()

    assert srun(cli, commands)[0] == [0, 0]
    runs = [Trained(f"runs/small/00{number}") for number in (1, 2)]
    assert {run.folder.read_identity().seed for run in runs} == {0, 1}
    assert all(run.status.step == 18 and "independent" in run.log for run in runs)


def test_a_script_calls_fit_with_a_live_model_under_torchrun(cli):
    Path("script.py").write_text(SCRIPT, encoding="utf-8")
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    cli.run(*flags, "script.py", write_config(plain_job(4)), program=TORCHRUN)
    for rank in (0, 1):
        state, step, weights = torch.load(f"result-{rank}.pt")
        assert (state, step) == ("finished", 9)
        torch.testing.assert_close(weights, Trained("second").weights(), rtol=0, atol=0)
    first = Trained("first")
    start = {"_target_": "WarmStart", "path": str(first.folder.model)}
    config = plain_job(8, model={"_target_": "Linear", "_args_": [4, 3]}, callbacks={"start": start})
    assert_alike(Trained("second"), train(config, run_dir="alone"))


def test_torchrun_restarts_after_an_error_that_reached_the_log(cli, tmp_path, two):
    mishap = part("Mishap", what="raise", step=5, once=str(tmp_path / "once"))
    config = write_config(small_job(callbacks={"mishap": mishap}))
    flags = [
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    agent = cli.start(*flags, "-m", "tui_trainer", config, "--headless", program=TORCHRUN)
    _, errors = agent.communicate(timeout=240)  # it loads torch three times in a row
    assert agent.returncode == 0, errors
    run = Trained("runs/small/001")
    for words in ("[rank 1] last words", "rank 1: KeyError: 'no such label'", "continuing from step"):
        assert words in run.log
    assert_identical(run, two.train(config, run_dir="whole"))


def test_two_nodes_train_are_steered_lose_a_node_and_continue(cli, tmp_path):
    config, run, port = write_config(endless_job(tmp_path)), Trained("runs/small/001"), free_port()

    def node(number):
        flags = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--local-addr=127.0.0.1"]
        flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
        flags += [f"--rdzv-conf=is_host={int(number == 0)},keep_alive_interval=2"]
        # With the store that agents share by default, a new agent cannot join one that has restarted.
        env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        with Path(f"node-{number}.log").open("ab") as log:
            words = [*flags, "-m", "tui_trainer", config, "--headless"]
            return cli.start(*words, program=TORCHRUN, env=env, stdout=log, stderr=log)

    agents = [node(0), node(1)]
    first = wait_for_status(run.path, lambda status: status.step > 6)
    cli.run("ctl", run.path, "lr", "0.5x")
    saved_at = int(cli.run("ctl", run.path, "save").stdout.split("step-")[1][:8])

    lost = [psutil.Process(agents[1].pid), *psutil.Process(agents[1].pid).children(recursive=True)]
    for process in lost:
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: not run.status.live)
    agents[1] = node(1)
    wait_for_status(run.path, lambda status: status.launch != first.launch and status.state == "running")
    wait_for(lambda: run.status.step > saved_at + 6)
    cli.run("ctl", run.path, "stop")
    assert [agent.wait(120) for agent in agents] == [0, 0]
    wait_until_gone(lost)

    assert [path.name for path in Path("runs/small").iterdir()] == ["001"]
    assert (run.status.state, run.status.lr) == ("finished", 0.005)
    assert list(run.values("train/loss")) == list(range(1, run.status.step + 1))
    by_rank = [{state["step"]: state["weights"] for state in notes(tmp_path, rank)} for rank in (0, 1)]
    assert by_rank[0] == by_rank[1]
    for rank in (0, 1):  # the steps that were done twice came out the same
        assert all(state["weights"] == by_rank[rank][state["step"]] for state in notes(tmp_path, rank))


def test_ranks_that_take_each_other_for_other_machines(cli):
    """127.1 leads to this machine, but is not known as loopback, as no cluster's MASTER_ADDR is."""
    meeting = {"MASTER_ADDR": "127.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    assert not Placement(0, 2, 0, host=meeting["MASTER_ADDR"]).on_loopback
    config = plain_job(4, folds=2)
    del config["data"]["val"]
    codes, outputs = srun(cli, [[write_config(config)]] * 2, **meeting)
    assert codes == [0, 0], outputs
    alone = train(config, "data.batch_size=8", run_dir="alone")
    for name in ("fold-1", "fold-2"):
        assert_alike(Trained(f"runs/small/001/{name}"), Trained(alone.path / name))
