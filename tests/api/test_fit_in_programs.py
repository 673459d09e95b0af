"""`fit` in a script, on a terminal and in a notebook's kernel."""

import signal
import sys
from pathlib import Path

import pytest

from tests.support.process import wait_for_status
from tests.support.terminal import Terminal
from tests.support.training import Trained

pytestmark = pytest.mark.slow

JOB = """
import torch, tui_trainer

class Talking(tui_trainer.Callback):
    def start(self, run):
        print("said by the callback")

def job(epochs):
    return {
        "data": {"train": torch.utils.data.TensorDataset(torch.randn(8, 2), torch.randn(8, 1))},
        "model": torch.nn.Linear(2, 1),
        "loss": torch.nn.functional.mse_loss,
        "train": {"epochs": epochs},
        "callbacks": {"talking": Talking()},
    }
"""


def script(lines):
    Path("script.py").write_text(JOB + lines)
    return [sys.executable, "script.py"]


def test_twice_in_a_script_and_sigterm_ends_it_after_a_save(cli):
    lines = 'for epochs in (2, 10**9):\n    print("returned", tui_trainer.fit(job(epochs)).step, flush=True)'
    process = cli.start(program=script(lines))
    wait_for_status("runs/run/002", lambda status: status.step > 0)
    process.terminate()
    stdout, _ = process.communicate(timeout=120)
    assert process.returncode == -signal.SIGTERM
    assert (stdout.count("said by the callback"), stdout.count("returned"), "returned 2" in stdout) == (
        2,
        1,
        True,
    )
    second = Trained("runs/run/002")
    assert second.checkpoint()["step"] == second.status.step
    assert second.log.count("said by the callback") == 1


def test_the_dashboard_twice_and_then_the_script_has_its_keyboard_back(cli):
    lines = 'states = [tui_trainer.fit(job(n)).state for n in (10**9, 2)]\nprint(states, input("name?"))'
    terminal = Terminal(cli)
    try:
        terminal.run(program=script(lines))
        terminal.wait_for("(?i)running")
        terminal.press("d")
        terminal.wait_for("detached")
        terminal.press("\x03")
        wait_for_status("runs/run/002", lambda status: status.state == "finished")
        terminal.wait_for("finished +run/002")  # the events speak of an unfinished run before that
        terminal.press("q")
        terminal.wait_for(r"name\?")
        terminal.press("Ada\n")
        terminal.wait_for(r"\['interrupted', 'finished'\] Ada")
        assert terminal.exit_code() == 0
        terminal.assert_restored()
    finally:
        terminal.hang_up()


def test_a_closed_dashboard_does_not_keep_the_model(cli):
    lines = "import gc, weakref\ngc.disable()\nconfig = job(2)\nalive = weakref.ref(config['model'])\n"
    lines += "tui_trainer.fit(config)\ndel config\nprint('the model is', alive())"
    terminal = Terminal(cli)
    try:
        terminal.run(program=script(lines))
        terminal.wait_for("(?i)finished")
        terminal.press("q")
        terminal.wait_for("the model is ")
        assert terminal.exit_code() == 0 and "the model is None" in terminal.text
    finally:
        terminal.hang_up()


@pytest.fixture
def kernel(monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import start_new_kernel

    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # which makes the kernel treat its descriptors differently
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    manager, client = start_new_kernel(startup_timeout=120)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_in_a_notebook(kernel):
    manager, client = kernel

    def cell(code, on_text=lambda text: None):
        shown = []

        def show(message):
            shown.append(message["content"].get("text", ""))
            on_text(shown[-1])

        reply = client.execute_interactive(code, output_hook=show, timeout=120, stop_on_error=False)
        return reply["content"].get("ename"), "".join(shown)

    assert cell(JOB) == (None, "")
    for number in ("001", "002"):
        error, shown = cell("print(tui_trainer.fit(job(2)).state)")
        assert error is None
        assert shown.count("said by the callback") == shown.count("epoch 2  step 2") == 1
        assert shown.endswith(f"runs/run/{number}/model.pt\nfinished\n")
        assert "said by the callback" in Trained(f"runs/run/{number}").log

    def interrupt(text):
        if "epoch 1 " in text:
            manager.interrupt_kernel()

    assert cell("tui_trainer.fit(job(10**9))", interrupt)[0] == "KeyboardInterrupt"
    run = Trained("runs/run/003")
    assert (run.status.state, run.checkpoint()["step"]) == ("interrupted", run.status.step)
    assert cell("print(1 + 1)") == (None, "2\n")
