"""`tui-trainer run` around a process: what passes through, and what the script outlives."""

import json
import os
import resource
import signal
import subprocess
import sys
import sysconfig
import termios
import venv
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.process import wait_for, wait_for_status
from tests.support.terminal import Terminal
from tests.watching.tools import PYTHON, WATCH, curves, status
from tui_trainer.cli.arguments import mark_command
from tui_trainer.launch.watched.run import name_of
from tui_trainer.run.commands import Command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.reader import FolderLink

LOOP = """
import os, pathlib, sys, time, torch
pathlib.Path("pid").write_text(str(os.getpid()))
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while not os.path.exists("enough"):
    optimizer.zero_grad()
    model(torch.ones(2)).square().sum().backward()
    optimizer.step()
    print("one more")
    time.sleep(0.01)
pathlib.Path("ended well").touch()
"""


def loop(cli, *flags, **options):
    process = cli.start(*WATCH, *flags, PYTHON, "-c", LOOP, **options)
    wait_for_status("run", lambda status: status.step > 0)
    cli.adopt(int(Path("pid").read_text()))
    return process


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("python train.py --config a.py", "train"),
        ("torchrun --nproc-per-node 2 src/pretrain.py", "pretrain"),
        ("python -m torch.distributed.run -m my.trainer", "my.trainer"),
        ("/usr/bin/make train", "make"),
    ],
)
def test_a_run_is_named_after_its_script(words, name):
    assert name_of(words.split()) == name


def test_from_its_first_word_on_everything_is_the_commands():
    words = ["run", "--name", "a", "--headless", "--run-dir=b", "python", "--name", "c", "--help"]
    assert mark_command(words) == [*words[:5], "--", *words[5:]]


def test_exit_code_input_and_output_pass_through(cli):
    script = r"cat; printf 'a\rb\033[1m\377'; echo wrong >&2; exit 7"
    process = cli.start(*WATCH, "sh", "-c", script, "--help", stdin=subprocess.PIPE, encoding=None)
    out, err = process.communicate(b"typed\n")
    assert (process.returncode, out) == (7, b"typed\na\rb\x1b[1m\xff")
    assert b"wrong\n" in err and b"exited with 7, and no training step was seen" in err
    assert {"typed", r"b\x1b[1m\xff", "wrong"} <= set(Path("run/train.log").read_text().splitlines())
    assert (status().state, status().exit_code) == ("failed", 7)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "give the command"),
        (("no-such-program",), "is not a program"),
        (("train.py",), "try: tui-trainer run python train.py"),
        (("--save-every", "0", "true"), "minutes above 0"),
        (("--name", "../out", "true"), "cannot be a run's name"),
    ],
)
def test_bad_commands_start_nothing(words, message, capsys):
    from tui_trainer.cli.main import run_command

    Path("train.py").touch()
    assert run_command(["run", *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["INT", "TERM", "USR1", "USR2", "QUIT"])
def test_signals_pass_through_but_for_the_hang_up(cli, name):
    process = cli.start(*WATCH, "sh", "-c", f"trap 'exit 9' {name}; echo ready; while :; do sleep 0.05; done")
    assert process.stdout.readline() == "ready\n"
    wait_for_status("run", lambda status: status.heartbeat > 1)
    os.killpg(process.pid, signal.SIGHUP)
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert process.wait() == 9
    assert status().state == ("interrupted" if name in ("INT", "TERM") else "failed")


@pytest.mark.slow
def test_a_failure_at_import_shows_its_own_output_on_a_terminal(cli):
    terminal = Terminal(cli)
    terminal.run(*WATCH, PYTHON, "-c", "print('you said', input('name? ')); import missing")
    terminal.wait_for(r"name\?")
    terminal.press("Ada\n")
    assert terminal.exit_code() == 1
    for words in ("you said Ada", "No module named 'missing'", "no training step was seen"):
        assert words.replace(" ", "") in "".join(terminal.text.split())  # wherever its lines break


@pytest.mark.slow
def test_a_password_is_not_shown(cli):
    terminal = Terminal(cli)
    terminal.run(*WATCH, PYTHON, "-c", "import getpass; print(getpass.getpass('key? ')[::-1])")
    terminal.wait_for(r"key\?")
    wait_for(lambda: not termios.tcgetattr(terminal._slave)[3] & termios.ECHO)
    terminal.press("secret\n")
    assert terminal.exit_code() == 0
    assert "terces" in terminal.text and "secret" not in terminal.text
    terminal.assert_restored()


def test_lines_keep_their_order_where_both_streams_go_to_one_file(cli):
    done = cli.run(
        *WATCH, "sh", "-c", "for n in $(seq 200); do echo $n; echo $n >&2; done", stderr=subprocess.STDOUT
    )
    assert [int(line) for line in done.stdout.splitlines() if line.isdecimal()] == sorted(
        [*range(1, 201)] * 2
    )


@pytest.mark.slow
@pytest.mark.parametrize("when", ["in the loop", "after it"])
def test_after_quit_a_shell_script_does_not_go_on(cli, when):
    Path("train.py").write_text(LOOP + "while not os.path.exists('leave'): time.sleep(0.01)")
    process = cli.start(*WATCH, "bash", "-c", f"{PYTHON} train.py; sleep 5; touch deployed")
    wait_for_status("run", lambda status: status.step > 0)
    if when == "after it":
        Path("enough").touch()
        wait_for(Path("ended well").exists)
    FolderLink(RunFolder(Path("run").absolute())).send(Command("quit", source="ctl"))
    wait_for(lambda: not list(Path("run").glob(".command-*")))
    Path("leave").touch()
    process.communicate()
    assert (process.returncode, Path("deployed").exists()) == (75, False)


@pytest.mark.slow
def test_keys_then_a_dropped_link_then_attach(cli):
    terminal = Terminal(cli, columns=140)
    terminal.run(*WATCH, PYTHON, "-c", LOOP + "print('you said', input('more? '))")
    terminal.wait_for("halve lr")
    cli.adopt(int(Path("pid").read_text()))
    cli.adopt(status().pid)
    terminal.wait_for("steps/s")
    assert " eval" not in terminal.text.splitlines()[-1]
    for key, answer in {
        "l": "0.5 times the script's own",
        "s": "saved step",
        "e": "does not offer eval",
    }.items():
        terminal.press(key)
        terminal.wait_for(answer)
    terminal.press("8")
    terminal.wait_for("one more")
    terminal.hang_up()
    step = status().step
    wait_for_status("run", lambda status: status.step > step + 100)

    again = Terminal(cli)
    again.run("attach", "run")
    Path("enough").touch()
    again.wait_for(r"more\?")
    again.press("isecret\r")
    again.wait_for("finished")
    assert "you said secret" in Path("run/train.log").read_text()
    assert b"secret" not in Path("run/events.jsonl").read_bytes()


@pytest.mark.slow
def test_detach_by_key_and_quit_by_key(cli):
    terminal = Terminal(cli)
    terminal.run(*WATCH, PYTHON, "-c", LOOP)
    terminal.wait_for("halve lr")
    cli.adopt(status().pid)
    terminal.press("d")
    assert terminal.exit_code() == 0
    cli.run("ctl", "run", "quit")
    terminal.run("run", "--run-dir", "second", PYTHON, "-c", LOOP)
    terminal.wait_for("halve lr")
    terminal.press("\x03")
    assert terminal.exit_code() == 75
    terminal.assert_restored()
    assert [Path(run, "checkpoints/last.pt").exists() for run in ("run", "second")] == [True, True]


@pytest.mark.slow
def test_it_is_an_ordinary_run(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert cli.run(*WATCH, "--detach", "--save-every", "0.001", PYTHON, "-c", LOOP).stdout == "run\n"
    cli.adopt(status().pid)
    wait_for(lambda: Path("run/events.jsonl").read_text().count('"type":"checkpoints"') > 4)
    assert "steps/s" in cli.run("status", "run").stdout
    assert "running" in cli.run("ls", ".").stdout
    Path("enough").touch()
    ended = wait_for_status("run", lambda status: status.state == "finished")
    assert len(list(Path("run/checkpoints").glob("step-*.pt"))) == 3
    cli.run("export", "run", "weights.pt")
    torch.nn.Linear(2, 1).load_state_dict(torch.load("weights.pt"))
    cli.run("export", "run", "history.csv")
    assert f"{ended.step},0,lr,0.01" in Path("history.csv").read_text()
    shown = EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert {one.step: one.value for one in shown} == curves()["train/loss"]
    events = [json.loads(line) for line in Path("run/events.jsonl").read_text().splitlines()]
    assert events[0]["command"] == [PYTHON, "-c", LOOP]
    assert any(event["type"] == "system" and event["process_memory"] for event in events)
    for words in (("--resume", "run"), ("eval", "run"), ("replay", "run", "--run-dir", "again")):
        assert "is a watched script" in cli.run(*words, code=2).stderr
    assert "already holds a run" in cli.run(*WATCH, "true", code=2).stderr


@pytest.mark.slow
def test_the_script_outlives_our_death_even_in_a_pause(cli):
    process = loop(cli)
    cli.run("ctl", "run", "pause")
    socket = Path(psutil.Process(int(Path("pid").read_text())).environ()["TUI_TRAINER_WATCHER"])
    process.kill()
    process.wait()
    assert "goes on unwatched" in next(
        line for line in process.stderr if "watching in" not in line and "pause" not in line
    )
    Path("enough").touch()
    process.communicate()
    assert Path("ended well").exists()
    socket.unlink()
    socket.parent.rmdir()


@pytest.mark.slow
def test_a_full_disk_ends_the_watching_with_one_warning(cli):
    process = loop(cli)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (Path("run/events.jsonl").stat().st_size,) * 2)
    warning = next(line for line in process.stderr if "warning" in line)
    assert "the watching has ended" in warning and "The script goes on" in warning
    Path("enough").touch()
    assert "warning" not in process.stderr.read()
    assert process.wait() == 0 and Path("ended well").exists()


@pytest.mark.slow
def test_a_python_that_has_only_torch_and_a_sitecustomize_of_its_own(cli, monkeypatch):
    venv.create("bare", symlinks=True)
    ours = Path(sysconfig.get_path("purelib"))
    theirs = Path("bare/lib", ours.parent.name, "site-packages")
    for name in ("torch", "torchgen", "functorch", "sympy", "mpmath", "typing_extensions.py", "nvidia"):
        (theirs / name).symlink_to(ours / name)
    Path("mine").mkdir()
    Path("mine/sitecustomize.py").write_text("WHOSE = 'mine'")
    monkeypatch.setenv("PYTHONPATH", "mine")
    checks = """
import importlib.util, sitecustomize, sys
assert sitecustomize.WHOSE == "mine" and "torch" not in sys.modules
assert not any(map(importlib.util.find_spec, ["tui_trainer", "msgspec", "numpy"]))
assert importlib.util.find_spec("torch")
"""
    process = cli.start(*WATCH, "bare/bin/python", "-c", checks + LOOP)
    assert wait_for_status("run", lambda status: status.step or not status.live).live, process.communicate()
    cli.run("ctl", "run", "stop")
    assert process.wait() == 75
    assert torch.load("run/checkpoints/last.pt").keys() == {"format", "step", "model", "optimizer"}


@pytest.mark.slow
def test_stages_in_several_processes_and_forked_workers(cli):
    Path("stage.py").write_text("""
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(2):
    for batch in torch.utils.data.DataLoader(torch.ones(6, 2), 2, num_workers=1):
        model(batch).sum().backward()
        optimizer.step()
""")
    done = cli.run(*WATCH, "sh", "-c", f"{sys.executable} stage.py && {sys.executable} stage.py")
    assert list(curves()["train/loss"]) == list(range(1, 13))
    assert "unwatched" not in done.stderr
