"""What a launcher's variables mean."""

import os

import pytest

from tests.support.terminal import Terminal
from tui_trainer.errors import Refusal
from tui_trainer.run.placement import Placement, launcher_placement

TORCHRUN = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29500"
SRUN = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=2 SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4"
SCRIPT = "ENVIRONMENT=BATCH SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8"


@pytest.fixture
def placement(monkeypatch):
    for name in ("MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE", "ENVIRONMENT"):
        monkeypatch.delenv(name, raising=False)

    def read(variables):
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))
        return launcher_placement()

    return read


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCHRUN, Placement(3, 4, 1, 2, "node1", 29500)),
        (f"{SRUN} {TORCHRUN}", Placement(3, 4, 1, 2, "node1", 29500)),
        (f"{SRUN} MASTER_ADDR=node1 MASTER_PORT=1234", Placement(2, 4, 0, None, "node1", 1234)),
        (f"{SCRIPT} {SRUN} MASTER_ADDR=node1 SLURM_STEP_NUM_NODES=1", Placement(2, 4, 0, 4, "node1", 15007)),
        (f"{SRUN} MASTER_ADDR=node1 SLURM_STEP_ID=1", Placement(2, 4, 0, None, "node1", 16016)),
    ],
)
def test_ranks_of_one_job(placement, variables, expected):
    assert placement(variables) == expected


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "RANK=8",
        SRUN,
        f"{SCRIPT} MASTER_ADDR=node1",
        f"{SRUN} MASTER_ADDR=node1 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0",
        f"{SRUN} MASTER_ADDR=node1 SLURM_PTY_PORT=4000",
        f"{SRUN} {TORCHRUN} RANK=0 WORLD_SIZE=1",
    ],
)
def test_processes_on_their_own(placement, variables):
    assert placement(variables) is None


@pytest.mark.parametrize(
    "variables", ["RANK=0 WORLD_SIZE=2", f"{TORCHRUN} RANK=4", f"{TORCHRUN} MASTER_PORT=70000"]
)
def test_variables_that_do_not_add_up(placement, variables):
    with pytest.raises(Refusal):
        placement(variables)


def test_tasks_join_that_srun_starts_from_an_interactive_shell(placement, cli):
    """They inherit its SLURM_PTY_PORT, but only the shell is a task with a terminal."""
    inherited, joined = (
        f"{SRUN} MASTER_ADDR=node1 SLURM_PTY_PORT=4000",
        Placement(2, 4, 0, None, "node1", 15007),
    )
    terminal, wrapper = Terminal(cli), cli.start("100", program=("sleep",))
    try:
        assert placement(f"{inherited} SLURM_TASK_PID={terminal.shell.pid}") is None
    finally:
        terminal.hang_up()
    assert placement(f"{inherited} SLURM_TASK_PID={wrapper.pid}") == joined
    assert placement(f"{inherited} SLURM_TASK_PID={os.getpid()}") == joined


def test_only_a_job_on_several_machines_listens_beyond_loopback():
    assert Placement(0, 2, 0, 2, "node1", 1).on_loopback
    assert Placement(0, 2, 0, 1, "127.0.0.1", 1).on_loopback
    assert not Placement(0, 2, 0, 1, "node1", 1).on_loopback
