"""A user's code that a test can hold up, or make fail, by leaving files in the working directory."""

import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import torch


def trap(place):
    """Waits as long as `hold-PLACE` is there, and runs the code in `do-PLACE`."""
    if Path(f"hold-{place}").exists():
        Path(f"held-{place}").touch()
        while Path(f"hold-{place}").exists():
            time.sleep(0.01)
    if (order := Path(f"do-{place}")).exists():
        code = order.read_text()
        order.unlink()
        exec(code)


def step(model, batch, context):
    if Path("slowly").exists():
        time.sleep(0.02)  # which leaves the processor to the tests
    output = model(batch[0])
    trap(context.split)
    return {"loss": context.loss(output, batch[1]), "output": output, "target": batch[1]}


def collate(samples):
    trap("loading")
    return torch.utils.data.default_collate(samples)


def forking_collate(samples):
    """Ends each child before it has had time to do anything, and lets one look at its handlers."""
    fork = multiprocessing.get_context("fork")
    for _ in range(3):
        (child := fork.Process(target=time.sleep, args=(20,))).start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
    (child := fork.Process(target=_check_handlers)).start()
    child.join()
    assert child.exitcode == 0
    return torch.utils.data.default_collate(samples)


def _check_handlers():
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    for number in (signal.SIGTERM, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH):
        assert signal.getsignal(number) == signal.SIG_DFL


class Traps:
    def setup(self, run):
        trap("setup")
        if Path("slowly").exists():  # so never in the tests' own process
            os.fsync = _trapped(os.fsync)

    def finish(self, run):
        trap("finish")


class Paced:
    """For SLURM's jobs, several of which share the working directory."""

    def setup(self, run):
        self.job, self.rank, self.steps = os.environ.get("SLURM_JOB_ID"), run.rank, 0

    def step_end(self, run, applied):
        self.steps += 1
        if self.steps > 8 and Path("paced").exists():
            Path(f"training-{self.job}-{os.environ.get('SLURM_RESTART_COUNT', 0)}").touch()
            time.sleep(1)

    def state_dict(self):
        if self.rank == 0:
            trap(f"save-{self.job}")
        return {}

    def load_state_dict(self, state):
        pass


class PrintsItsGpus:
    def setup(self, run):
        print("GPUs:", os.environ["CUDA_VISIBLE_DEVICES"])


def _trapped(fsync):
    def before_the_checkpoint_appears(descriptor):
        is_saving = threading.current_thread().name.startswith("checkpoints")
        if is_saving and any(Path().rglob("checkpoints/.*.unfinished")):
            trap("save")
        fsync(descriptor)

    return before_the_checkpoint_appears
