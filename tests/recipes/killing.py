import os
import signal
from pathlib import Path

from tests.support.process import wait_for


class KillOnce:
    """In step 13, if the file `kill` is there."""

    def step_end(self, run, applied):
        if run.step == 13 and Path("kill").exists():
            wait_for(lambda: (run.run_dir / "checkpoints/step-00000010.pt").exists(), "the checkpoint")
            Path("kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
