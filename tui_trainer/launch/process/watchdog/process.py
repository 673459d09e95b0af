"""The watchdog's own process. Its standard input is a socket to its rank."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator

import msgspec

from tui_trainer.errors import Refusal
from tui_trainer.launch.process import notify
from tui_trainer.launch.process.watchdog.judge import Judge
from tui_trainer.launch.process.watchdog.messages import Orders
from tui_trainer.launch.process.watchdog.rank import Rank
from tui_trainer.run import linux, stacks, text
from tui_trainer.run.events import Stack
from tui_trainer.run.outcome import stalled
from tui_trainer.run.status import Status, read_snapshot
from tui_trainer.run.vitals import Answer, Note, Stall, Work, is_for_workers

_ROUND_SECONDS = 0.25
_LONGEST_ROUND_SECONDS = 1.0  # after a longer one, this process was suspended along with the job
_NOTE_SECONDS = 1.0
_QUITTING_SECONDS = 30.0  # for a rank that can still hear us
_EXIT_SECONDS = 5.0
_DYING_SECONDS = 10.0


class Watch:
    def __init__(self, line: socket.socket) -> None:
        lines = line.makefile("rb")
        self._line, self._orders = line, msgspec.json.decode(lines.readline(), type=Orders)
        self._rank = Rank(self._orders, lines)
        self._vitals = self._rank.vitals
        self._judge, self._note = Judge(self._orders.after_seconds), Note()
        self._noted, self._writing = 0.0, threading.Lock()
        self._excuse: float | None = None  # the last that another rank left
        self._next_look = 0.0  # in quiet seconds
        self._has_given_back = False

    def run(self) -> None:
        threading.Thread(target=self._answer_questions, daemon=True).start()
        kills = latest = linux.memory_kills()
        before, calm = time.monotonic(), 0.0
        for _ in self._rounds():
            now = time.monotonic()
            seconds, before = min(now - before, _LONGEST_ROUND_SECONDS), now
            with contextlib.suppress(OSError, Refusal):
                if self._orders.judges:
                    self._weigh(seconds)
                elif self._orders.rank:
                    self._follow()
            if (so_far := linux.memory_kills()) == latest:  # a victim takes a while to go
                calm += seconds
            else:
                latest, calm = so_far, 0.0
            kills = latest if calm > _DYING_SECONDS else kills
        if not self._orders.rank:
            self._note.out_of_memory = linux.memory_kills() > kills
            self._tell_of_death()

    def _rounds(self, seconds: float = float("inf")) -> Iterator[None]:
        """For as long as the rank lives."""
        deadline = time.monotonic() + seconds
        while self._rank.lives() and time.monotonic() < deadline:
            yield
            self._rank.gone.wait(_ROUND_SECONDS)

    def _answer_questions(self) -> None:
        """And keeps the note, so that neither waits for a verdict."""
        answered: set[str] = set()
        for _ in self._rounds():
            if time.monotonic() - self._noted >= _NOTE_SECONDS and not self._rank.is_suspended():
                if (memory := self._rank.memory()) is not None:
                    self._note.memory, self._note.host_memory = memory
                self._write_note()
            questions = self._vitals.questions()
            if new := questions - answered:
                answer = self._rank.answer(with_workers=any(map(is_for_workers, new)))
                for question in self._vitals.questions() & new:
                    self._vitals.write(f"answer-{question}-{self._orders.rank}", answer)
            answered = questions

    def _write_note(self) -> None:
        with self._writing:
            self._noted, self._note.beat = time.monotonic(), self._note.beat + 1
            self._note.stack, self._note.stack_age = self._rank.last_stack()
            self._vitals.write(f"note-{self._orders.rank}", self._note)

    def _follow(self) -> None:
        """Rank 0 waits while this one compiles. And a rank without the GIL would never hear of the end."""
        if self._rank.is_excused():
            self._vitals.write("excuse", time.time())
        elif self._orders.quits and self._rank.is_silent:
            note, status = self._vitals.note(), read_snapshot(self._vitals.folder)
            if (note and note.stall) or (status and status.launch == self._orders.launch and not status.live):
                self._force_exit()

    def _weigh(self, seconds: float) -> None:
        if not self._is_quiet(seconds):
            if self._note.stall is not None:
                self._announce(None)
            return
        is_due = self._judge.quiet >= max(self._judge.limit("step"), self._next_look)
        if is_due and (self._note.stall is not None or self._is_overdue()):
            self._raise_alarm()

    def _is_quiet(self, seconds: float = 0.0, *, excused: bool = False) -> bool:
        """Tells the judge the news."""
        excuse = self._vitals.read("excuse", float) or self._excuse
        excused = excused or self._rank.is_excused() or excuse != self._excuse or not self._rank.lives()
        self._excuse = excuse
        self._judge.hear(self._rank.pulse, seconds, excused=excused)
        if not self._judge.quiet:
            self._next_look = 0.0
        return self._judge.quiet > 0

    def _is_overdue(self) -> bool:
        """The last pulse may be from long before, and knows nothing of the other ranks."""
        judge, works = self._judge, {answer.work for answer in self._ask(with_workers=False)}
        work: Work = "step" if works == {"step"} else "other"
        self._next_look = min(judge.quiet + judge.limit("step"), judge.limit(work))
        return self._is_quiet(excused="excused" in works) and judge.quiet >= judge.limit(work)

    def _ask(self, *, with_workers: bool) -> list[Answer]:
        try:
            answers = self._vitals.ask(with_workers=with_workers)
        except OSError:  # the disk is full
            answers = []
        if not answers or not answers[0].stacks[0].frames:
            answers[:1] = [self._rank.answer(with_workers=with_workers)]
        return answers

    def _raise_alarm(self) -> None:
        """Or brings one up to date, each time that the stall has lasted as long again."""
        answers = self._ask(with_workers=True)
        if not self._is_quiet(excused=any(answer.work == "excused" for answer in answers)):
            return
        self._next_look = 2 * self._judge.quiet
        places = [stack for answer in answers for stack in answer.stacks]
        words = f"no progress for {text.duration(self._judge.quiet)}"
        stall = Stall(
            ": ".join(filter(None, [words, stacks.in_a_sentence(places)])), places, self._orders.quits
        )
        if self._rank.is_silent:
            self._log("WARNING", f"stalled: {stall.text}", places)
        if self._note.stall is None:
            status = read_snapshot(self._vitals.folder) or Status()
            status.reason = stall.text + (", so it quits unless it recovers at once" if stall.quits else "")
            sending = self._notify("stalled", status)
            if stall.quits and sending is not None:
                sending.wait()  # a scheduler ends all processes with the trainer
                if not self._is_quiet():
                    self._log("INFO", "the stall is over, so the run does not quit", [])
                    return
        self._announce(stall)
        if stall.quits:
            for _ in self._rounds(0 if self._rank.is_silent else _QUITTING_SECONDS):
                pass
            self._give_terminal_back(f"interrupted: {stalled(stall.text).reason}")
            self._force_exit()

    def _announce(self, stall: Stall | None) -> None:
        self._note.stall = stall
        self._write_note()
        self._line.sendall(msgspec.json.encode(stall) + b"\n")

    def _force_exit(self) -> None:
        if self._orders.tripwire is not None:
            linux.trip(self._orders.tripwire)
            for _ in self._rounds(_EXIT_SECONDS):
                pass
        if self._rank.lives():
            os.kill(self._orders.pid, signal.SIGKILL)

    def _tell_of_death(self) -> None:
        status = read_snapshot(self._vitals.folder)
        if status is not None and status.live and status.launch == self._orders.launch:
            self._write_note()
            self._vitals.tell_of_death(status)
            status.reason = self._rank.redact(status.reason)
            is_lost = status.state == "lost"
            words = f"{status.state} at step {status.step}: {status.reason}"
            self._give_terminal_back(words)
            self._log("ERROR" if is_lost else "INFO", words, status.stacks if is_lost else [])
            if is_lost:
                self._notify("failed", status)

    def _give_terminal_back(self, words: str) -> None:
        if (terminal := self._rank.pulse.terminal) is not None and not self._has_given_back:
            self._has_given_back = True
            terminal.give_back(f"{self._vitals.folder}: {words}")

    def _notify(self, event: str, status: Status) -> notify.Sending | None:
        if self._orders.urls and event in self._orders.events:
            with contextlib.suppress(OSError):
                return notify.send(self._orders.urls, event, self._vitals.folder, status)
        return None

    def _log(self, level: str, words: str, places: list[Stack]) -> None:
        notify.add_to_log(
            self._vitals.folder, level, self._rank.redact("\n".join([words, *stacks.report(places)]))
        )


def main() -> None:
    Watch(socket.socket(fileno=0)).run()
    os._exit(0)  # a thread may still be reading from the socket
