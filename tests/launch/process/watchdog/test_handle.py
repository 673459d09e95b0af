import faulthandler
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from tests.support.training import small_job, train
from tui_trainer.run import linux, traces
from tui_trainer.run.events import Stack
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.stacks import Dump, in_a_sentence, stack_of
from tui_trainer.run.status import Status, write_status
from tui_trainer.run.vitals import Note, Vitals, last_known


def test_a_launch_leaves_no_process_thread_or_file_and_the_callers_faulthandler_as_it_was():
    def now():
        return psutil.Process().children(), faulthandler.is_enabled(), signal.getsignal(signal.SIGURG)

    children, *handlers = now()
    run = train(small_job(stall={"action": "quit"}))
    assert set(now()[0]) <= set(children) and list(now()[1:]) == handlers
    assert not faulthandler.unregister(signal.SIGURG)
    assert "pulse" not in [thread.name for thread in threading.enumerate()]
    assert not list(run.path.glob(".watchdog*"))


def test_a_dump_gives_the_users_line_also_in_a_folder_that_is_not_ascii():
    with traces.tracing(lambda: Path("trace")):
        exec(compile("\nsignal.raise_signal(signal.SIGURG)", "/données/net.py", "exec"))
    dump = Dump.parse(Path("trace").read_bytes())
    assert (dump.signal, stack_of("", dump.current).line) == (None, "/données/net.py:2 in <module>")


def test_the_rank_that_holds_up_the_others_is_named_first():
    lines = ["/a.py:1 in f", "/a.py:1 in f", "/b.py:2 in g", "/a.py:1 in f"]
    places = [Stack(f"rank {rank}", line, [line]) for rank, line in enumerate(lines)]
    assert in_a_sentence(places) == "rank 2 is at b.py:2 in g; rank 0 and 2 more are at a.py:1 in f"


def test_a_kill_for_memory_is_counted_in_the_control_group_and_told(tmp_path, monkeypatch):
    Path("cgroup").write_text("0::/job\n")
    Path("job").mkdir()
    Path("job/memory.events").write_text("oom 3\noom_kill 2\n")
    monkeypatch.setattr(linux, "_OWN_GROUP", tmp_path / "cgroup")
    monkeypatch.setattr(linux, "_GROUPS", tmp_path)
    assert linux.memory_kills() == 2

    vitals, status = Vitals(RunFolder(tmp_path), "launch"), Status(host="node", launch="launch")
    write_status(vitals.folder, status)
    vitals.write("note-0", Note(memory=15 * 10**9, host_memory=(159 * 10**8, 16 * 10**9), out_of_memory=True))
    vitals.tell_of_death(status)
    assert status.reason == (
        "its process on node was killed by SIGKILL for lack of memory; "
        "it held 15 GB of memory, with 15.9 GB of 16 GB in use"
    )


def test_a_tripwire_that_is_taken_down_ends_nothing():
    program = """
from tui_trainer.run import linux
import os, time
with linux.tripwire(75) as wire:
    copy = os.dup(wire)
linux.trip(copy)
time.sleep(0.1)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_native_handler_of_segfaults_keeps_them_during_a_launch_and_after_it(when):
    program = """
import ctypes, pathlib, signal, sys
from tui_trainer.run import traces
library = ctypes.CDLL(None)
def handle(when):
    if when == sys.argv[1]:
        library.signal(signal.SIGSEGV, library.getpid)
handle("before")
with traces.tracing(lambda: pathlib.Path("trace")):
    handle("during")
    signal.raise_signal(signal.SIGSEGV)
signal.raise_signal(signal.SIGSEGV)
"""
    assert subprocess.run([sys.executable, "-c", program, when]).returncode == 0
    assert not Path("trace").read_bytes()


def test_the_age_of_an_old_stack_is_told():
    stack = Stack("the trainer", "/a.py:1 in f", ["/a.py:1 in f"])
    assert last_known(stack, Note(stack=stack, stack_age=0.5)) == "; it was last at a.py:1 in f"
    assert last_known(stack, Note(stack=stack, stack_age=40)) == "; it was last at a.py:1 in f, 40s before"
