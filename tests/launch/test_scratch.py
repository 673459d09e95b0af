import _thread
import signal
import time

import pytest

from tests.support.training import small_job
from tui_trainer.config import load_config
from tui_trainer.errors import Exit
from tui_trainer.launch.scratch import trial
from tui_trainer.run import signals


def as_if_in(module, code):
    """Runs the code under a module's name. Returns the exit code, and the code's variables."""
    names = {"__name__": module, "signal": signal, "time": time}

    with pytest.raises(Exit) as ending, trial(load_config([small_job()]), print):
        exec(code, names)
        time.sleep(60)
    return ending.value.exit_code, names


@pytest.mark.parametrize(
    ("module", "goes_on"), [("threading", True), ("multiprocessing.queues", True), ("mine", False)]
)
def test_a_signal_waits_until_the_locks_of_the_standard_library_are_released(module, goes_on):
    code, names = as_if_in(module, "signal.raise_signal(signal.SIGTERM)\nreleased = True")
    assert (code, "released" in names) == (128 + signal.SIGTERM, goes_on)


def test_but_not_for_ever():
    code, names = as_if_in("threading", "signal.raise_signal(signal.SIGTERM)\ntime.sleep(60)\nwoke = True")
    assert (code, "woke" in names) == (128 + signal.SIGTERM, False)


def test_a_signal_that_another_thread_took_waits_while_loader_workers_start():
    done = []
    with pytest.raises(Exit), trial(load_config([small_job()]), print):
        with signals.blocked(signals.TO_THE_RUN):
            _thread.interrupt_main(signal.SIGTERM)
            done.extend(number for number in range(1000))
        time.sleep(60)
    assert len(done) == 1000
