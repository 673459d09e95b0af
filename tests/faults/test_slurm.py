"""The script in docs/slurm.md, with stand-ins for SLURM's commands."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.faults.job import RUN
from tests.support.process import COMMAND, PATIENCE_SECONDS

PAGE = Path(__file__).parents[2] / "docs" / "slurm.md"
STAND_INS = {"srun": 'exec "$@"', "scontrol": 'echo "$@" >> asked'}


@pytest.mark.slow
def test_the_script_survives_its_time_limit_and_pre_emption_and_heeds_quit(job, cli, tmp_path):
    script = re.search(r"```bash\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    script = script.replace("cfg.yaml", "job.yaml quit_after_minutes=230")
    script = script.replace("$SLURM_JOB_NAME-$SLURM_JOB_ID", "small/001")
    for name, line in STAND_INS.items():
        Path(name).write_text(f"#!/bin/sh\n{line}\n")
        Path(name).chmod(0o755)

    def slot(restarts):
        slurm = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
        path = {"PATH": os.pathsep.join([str(tmp_path), str(Path(COMMAND).parent), os.defpath])}
        shell = cli.start("-c", script, program=("bash",), env=os.environ | slurm | path)
        job.wait_for(lambda status: status.state == "running")
        return shell

    preempted = slot(0)
    os.killpg(preempted.pid, signal.SIGTERM)
    assert preempted.wait(PATIENCE_SECONDS) == 143
    assert job.status.state == "interrupted"

    left = slot(1)
    cli.run("ctl", RUN, "quit")
    assert left.wait(PATIENCE_SECONDS) == 75
    assert not Path("asked").exists()

    timed_out = slot(2)
    cli.run("ctl", RUN, "set", "quit_after_minutes=0.001")
    assert timed_out.wait(PATIENCE_SECONDS) == 75
    assert Path("asked").read_text() == "requeue 7\n"
    job.assert_continues_exactly()
