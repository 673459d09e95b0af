import os
from pathlib import Path
from signal import SIGTERM

import pytest

from tests.faults.job import RUN, assert_no_thread_spins, wait_until_gone
from tests.support.process import wait_for

slow = pytest.mark.slow

BREAK_THE_DASHBOARD = """
from tui_trainer.dashboard.session import Session
Session.poll = lambda *_: 1 / 0
"""


def open_dashboard(job, terminal, *words):
    terminal.run("job.yaml", *words)
    terminal.wait_for(r"\A running ")
    return job.wait_until_training()


def test_the_keys_work_and_quitting_restores_the_terminal(job, new_terminal):
    terminal = new_terminal(columns=80, rows=24)
    trainer = open_dashboard(job, terminal)
    terminal.press(b"\xff\xfe")  # not UTF-8, as old mouse reports are not
    terminal.press("s")
    saved = int(terminal.wait_for(r"✓ saved step-(\d+)\.pt")[1])
    terminal.press("l")
    terminal.wait_for("✓ the rate went from 0.01 to 0.005")
    job.do("train", "os.system('echo from a child process'); breakpoint()")
    wait_for(lambda: "from a child process" in job.log and "breakpoint() was passed over" in job.log)
    terminal.press("p")
    terminal.wait_for(r"\A paused ")
    terminal.press("p")
    terminal.wait_for(r"\A running ")
    terminal.press("q")
    terminal.wait_for("(?i)save and quit")
    terminal.press("y")

    assert terminal.exit_code() == 75
    terminal.assert_restored()
    assert f"{RUN}: interrupted at step {job.status.step}: quit by key" in terminal.text
    assert f"Continue with: tui-trainer --resume {RUN}" in terminal.text
    assert b"from a child process\r\n" not in terminal.received
    assert job.folder.checkpoint(saved).exists()
    job.assert_saved_where_it_left()
    wait_until_gone(trainer)


@slow
def test_a_run_that_gave_way_to_another_is_summed_up_too(job, terminal):
    open_dashboard(job, terminal)
    Path("other.yaml").write_text("extends: job.yaml\nseed: 7\nname: other\n")
    terminal.press("o")
    terminal.wait_for("other.yaml")
    terminal.press("other.yaml\r")
    terminal.wait_for("save, then new run")
    terminal.press("n")
    terminal.wait_for(r"\A running +other/001")
    terminal.press("\x03")
    assert terminal.exit_code() == 75
    assert f"Continue with: tui-trainer --resume {RUN}" in terminal.text
    assert "Continue with: tui-trainer --resume runs/other/001" in terminal.text


@slow
def test_finishing_another_run_does_not_pass_for_finishing_the_one_named(job, terminal):
    open_dashboard(job, terminal)
    Path("other.yaml").write_text("extends: job.yaml\nseed: 7\nname: other\ntrain: {steps: 2}\n")
    terminal.press("o")
    terminal.wait_for("other.yaml")
    terminal.press("other.yaml\r")
    terminal.wait_for("save, then new run")
    terminal.press("n")
    terminal.wait_for(r"\A finished +other/001")
    terminal.press("q")
    assert terminal.exit_code() == 75


def test_training_outlives_the_terminal_and_attach_picks_it_up(job, terminal, new_terminal):
    trainer = open_dashboard(job, terminal, "data.workers=2")
    terminal.hang_up()
    wait_for(lambda: "the terminal has gone" in job.log)
    assert_no_thread_spins(job, trainer)

    other = new_terminal()
    other.run("attach", RUN)
    other.wait_for(r"\A running .*attached")
    other.press("x")
    other.wait_for("(?i)stop.*\\?")
    other.press("y")
    other.wait_for(r"\A finished ")
    wait_until_gone(trainer)
    other.press("q")
    assert other.exit_code() == 0
    other.assert_restored()


@slow
def test_a_headless_run_outlives_its_terminal(job, terminal):
    terminal.run("job.yaml", "--headless", "data.workers=2")
    terminal.wait_for(r"\[\.+\] step \d+/1000000")
    trainer = job.wait_until_training()
    terminal.hang_up()
    assert_no_thread_spins(job, trainer)
    trainer.terminate()
    wait_until_gone(trainer)
    job.assert_saved_where_it_left()


@slow
def test_d_gives_the_shell_back_without_a_break_in_training(job, terminal):
    trainer = open_dashboard(job, terminal, "data.workers=1")
    terminal.press("d")
    assert terminal.exit_code() == 0
    terminal.assert_restored()
    assert f"Watch it with: tui-trainer attach {RUN}" in terminal.text
    terminal.press("\x03")
    terminal.hang_up()
    job.assert_goes_on()
    assert job.status.pid == trainer.pid


@slow
@pytest.mark.parametrize("how", ["ctrl+c", "SIGTERM"])
def test_an_interrupt_saves_and_restores_the_terminal(job, terminal, how):
    trainer = open_dashboard(job, terminal, "data.workers=2")
    everyone = [trainer, trainer.parent(), *trainer.children()]
    if how == "ctrl+c":
        terminal.press("\x03\x03")
    else:
        os.killpg(os.getpgid(trainer.pid), SIGTERM)
    assert terminal.exit_code() == (75 if how == "ctrl+c" else 143)
    terminal.assert_restored()
    assert f"Continue with: tui-trainer --resume {RUN}" in terminal.text
    wait_until_gone(*everyone)
    job.assert_saved_where_it_left()


@slow
def test_a_later_ctrl_c_leaves_the_dashboard_of_a_step_that_hangs(job, terminal):
    trainer = open_dashboard(job, terminal, "data.workers=1")
    job.hold("train")
    terminal.press("\x03")
    terminal.wait_for("Ctrl.C again")
    beat = job.status.heartbeat
    job.wait_for(lambda status: status.heartbeat > beat + 14)  # more than five seconds
    terminal.press("\x03")
    assert terminal.exit_code() == 75
    terminal.assert_restored()
    wait_until_gone(trainer)


@slow
def test_a_stalled_link_holds_up_neither_training_nor_a_signal(job, terminal):
    trainer = open_dashboard(job, terminal)
    terminal.stall()
    terminal.press("2131" * 20)  # more frames than are kept for later
    job.assert_goes_on(steps=60)
    terminal.press("p")
    step = job.wait_for(lambda status: status.state == "paused").step
    terminal.recover()
    terminal.wait_for(rf"\A paused .* step +{step:,}/")

    terminal.stall()
    trainer.terminate()
    wait_until_gone(trainer)
    job.assert_saved_where_it_left()
    terminal.recover()
    assert terminal.exit_code() == 143
    terminal.assert_restored()


@slow
def test_training_outlives_a_dashboard_that_raises(job, terminal):
    open_dashboard(job, terminal)
    job.do("train", BREAK_THE_DASHBOARD)
    terminal.wait_for("The dashboard failed. Training goes on")
    terminal.assert_restored()
    job.assert_goes_on()
    assert "ZeroDivisionError" in job.log
    terminal.press("\x03")
    assert terminal.exit_code() == 130
    job.assert_saved_where_it_left()


@slow
def test_the_dashboard_stays_after_a_failure_and_then_prints_its_traceback(job, terminal):
    open_dashboard(job, terminal)
    job.do("train", "raise KeyError('[/no such label]')")
    terminal.wait_for(r"\A failed ")
    terminal.press("q")
    assert terminal.exit_code() == 1
    terminal.assert_restored()
    assert 'trapped.py", line' in terminal.text
    assert "KeyError: '[/no such label]'" in terminal.text


@slow
def test_breakpoint_works_headless(job, terminal):
    job.do("train", "answer = 6; breakpoint(); pass")
    terminal.run("job.yaml", "--headless", "train.steps=5")
    terminal.wait_for(r"\(Pdb\)")
    terminal.press("p answer * 7\n")
    terminal.wait_for(r"\(Pdb\) p answer \* 7\n42\n\(Pdb\)")
    terminal.press("continue\n")
    assert terminal.exit_code() == 0
    assert f"{RUN}: finished at step 5" in terminal.text
