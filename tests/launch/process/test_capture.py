"""What the user's code prints, on its way to the screen and to `train.log`."""

import os
import queue

import pytest

from tests.faults.conftest import job, new_terminal, terminal  # noqa: F401
from tui_trainer.launch.process.capture import OutputCapture

PIECES = [b"name? ", b"Ada\r", b"\n", b"\r 10%", b"\r 50%", b"\r100%\n", b"the end"]


@pytest.mark.parametrize(
    ("on_terminal", "expected"), [(True, b"".join(PIECES) + b"\n"), (False, b"name? Ada\n100%\nthe end\n")]
)
def test_only_a_terminal_sees_a_progress_bar_move(on_terminal, expected, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: on_terminal)
    capture, shown, logged, bars, read = OutputCapture(), [], [], [], queue.Queue()
    capture.on_bytes = lambda data, is_error: shown.append(data)
    capture.on_lines, capture.on_redraw = logged.append, bars.append
    take = capture._take
    monkeypatch.setattr(capture, "_take", lambda *arguments: read.put(take(*arguments)))
    with capture:
        for piece in PIECES:
            os.write(2, piece)
            read.get(timeout=60)
    capture.release()

    assert shown[0] == b"name? "  # a prompt does not wait for the end of its line
    assert b"".join(shown) == expected
    assert "".join(logged) == "name? Ada\n100%\nthe end\n"
    assert bars[-2:] == ["10%", "50%"]


@pytest.mark.slow
def test_the_dashboard_shows_a_bar_that_is_drawn_while_the_job_is_built(job, terminal):  # noqa: F811
    job.do("setup", "os.write(2, b'\\rdownloading 1.5/9.0 MB'); time.sleep(600)")
    terminal.run("job.yaml")
    terminal.wait_for(r"\A starting .*downloading 1\.5/9\.0 MB")
    terminal.press("\x03")
    assert terminal.exit_code() == 75
    terminal.assert_restored()
    assert "error" not in terminal.text
