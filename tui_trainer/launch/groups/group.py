"""A run that trains nothing itself, and launches its members inside its folder."""

import abc
import contextlib
import copy
import functools
import queue
import time
from collections.abc import Callable, Sequence

from tui_trainer.config import Config
from tui_trainer.engine.start import Start
from tui_trainer.errors import LiveElsewhere, Refusal
from tui_trainer.launch.failures import Failure
from tui_trainer.launch.groups import folds
from tui_trainer.launch.resolve.choosing import NothingToTrain, continue_run
from tui_trainer.launch.resolve.claim import Claim, claim_new, writing_to
from tui_trainer.launch.runner import Runner, TrainingRunner
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Answered, Evaluated, Event, StateChanged
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import Ending, diverged, finished, left_by, stopped_by
from tui_trainer.run.status import Members, Status
from tui_trainer.run.write.writer import Listener

_ROUND_SECONDS = 0.05
_OF_THE_GROUP = ("name", "launch", "host", "pid", "locked", "answers", "updated", "ended_by")
_FULFILLED_BY = {"stop": ("finished",), "quit": ("finished", "interrupted", "diverged")}


class GroupRunner(Runner):
    """A `FoldsRunner` or a `SweepRunner`."""

    def __init__(self, claim: Claim, listeners: Sequence[Listener], began: float) -> None:
        super().__init__(claim, listeners, began)
        self._unanswered: dict[str, Command] = {}  # `stop` and `quit` stay so until the group has ended

    @abc.abstractmethod
    def _train_all(self) -> Ending:
        """And writes the group's tables."""

    def _work(self) -> Ending | Failure:
        ending = self._train_all()
        late = [self.writer.commands.get() for _ in range(self.writer.commands.qsize())]
        for command in [*self._unanswered.values(), *late]:
            ok = ending.state in _FULFILLED_BY.get(command.action, ())
            words = f"{ending.state if ok else 'not carried out'}: {ending.reason}"
            self.writer.answer(command, words, ok=ok)
        return ending


def claim_member(
    group: RunFolder,
    folder: RunFolder,
    config: Config,
    start: Start | None = None,
    *,
    by_resume: bool = False,
) -> Claim | NothingToTrain:
    if folder.holds_run():
        chosen = continue_run(folder, config, start or Start(), by_resume=by_resume)
    else:
        chosen = claim_new(config, folder.path)
        chosen.inherit_sources(group)
    if isinstance(chosen, Claim):
        chosen.group = group
    return chosen


class FoldsRunner(GroupRunner):
    """One fold after another, in this process. Commands go to that fold, and the status has its figures."""

    def __init__(self, claim: Claim, listeners: Sequence[Listener], began: float) -> None:
        super().__init__(claim, listeners, began)
        self._numbers = folds.numbers_of(self.config)
        self._member: Runner | None = None
        self._shown: tuple[int, Callable[[], Status]] | None = None
        self._done: dict[int, RunFolder] = {}
        self._report: dict[str, float] = {}
        self.writer.refine = self._with_member

    def _work(self) -> Ending | Failure:
        """It is accepted once a member has shown that nothing refuses the config."""
        self.builder.check_targets()  # imports the user's files, which the group records too
        ending = super()._work()
        if isinstance(ending, Ending) and ending.state == "failed" and (member := self._member) is not None:
            return Failure(ending, member.trace, member.error, is_logged=True)
        return ending

    def write_output(self, lines: str) -> None:
        (self._member or self.writer).write_output(lines)

    def abandon(self, ending: Ending) -> None:
        if self._member is not None:
            self._member.abandon(ending)
        super().abandon(ending)

    def _train_all(self) -> Ending:
        ending = self._train_in_turn()
        return self._sum_up(ending) if ending.state == "finished" else ending

    def _train_in_turn(self) -> Ending:
        for number in self._numbers:
            folder = self.folder.member("fold", number)
            chosen = self._choose(number, folder)
            if isinstance(chosen, NothingToTrain):
                ending, was_accepted = self._pass_over(number, chosen), True
            else:
                ending, was_accepted = self._train(number, chosen)
            if was_accepted:
                self._accept()
            asked = {command.action: command.source for command in self._unanswered.values()}
            if not was_accepted or ending.state == "interrupted":
                return ending
            if ending.ended_by == "stop" and "stop" in asked:  # and not of this member alone
                return ending
            if ending.state == "finished":
                self._done[number] = folder
                self.folder.keep(folder.identity_file, folder.config, folder.journal, folder.model)
            else:
                return ending._replace(reason=f"fold {number}: {ending.reason}")
            # A command may have met the member just as it ended by itself.
            if number != self._numbers[-1] and asked.keys() & _FULFILLED_BY:
                return left_by(asked["quit"]) if "quit" in asked else stopped_by(asked["stop"])
        return finished("limit", f"trained {len(self._done)} folds")

    def _choose(self, number: int, folder: RunFolder) -> Claim | NothingToTrain:
        # If the group is being continued, the member that ended it goes on, even if stopped by hand.
        before = self.claim.previous or Status()
        was_last = before.members is not None and before.members.current == number
        ended_it = was_last and before.ended_by in ("divergence", "stop")
        return claim_member(
            self.folder, folder, folds.config_of(self.config, number), self.claim.start, by_resume=ended_it
        )

    def _pass_over(self, number: int, member: NothingToTrain) -> Ending:
        """It has ended in an earlier launch."""
        status = member.status
        if status.live:
            raise LiveElsewhere(f"{member.folder} is training in another process")
        for level, words in member.notes:
            self.writer.say(f"fold {number} has ended; {words}", level)
        self._shown = number, lambda: status
        self.writer.move_to(status.step)
        return diverged(status.reason) if status.state == "diverged" else finished("limit", status.reason)

    def _train(self, number: int, claim: Claim) -> tuple[Ending, bool]:
        """How it ended, and whether it was accepted."""
        name, numbers, writer = f"fold {number}", self._numbers, self.writer
        writer.say(f"{name} ({numbers.index(number) + 1} of {len(numbers)})")
        writer.flush()
        claim.on_event = self.claim.on_event
        member = self._member = start_runner(claim, [self._hear], self.began)
        self._shown = number, member.status
        ending = self._steer(member)
        writer.move_to(step := member.status().step)
        if ending.state == "finished":
            writer.say(f"{name} finished at step {step}: {ending.reason}")
        return ending, member.accepted

    def _steer(self, member: Runner) -> Ending:
        """Passes commands on until the member ends."""
        waiting = list(self._unanswered.values())
        while member.ending is None:
            if member.accepted and self.writer.status().state == "starting":
                self._accept()
                self.writer.emit(StateChanged(state="running"))
            for command in waiting:
                with contextlib.suppress(Refusal):  # it has just ended, and the next one gets the command
                    member.send(command)
            waiting = []
            with contextlib.suppress(queue.Empty):
                waiting = [command := self.writer.commands.get(timeout=_ROUND_SECONDS)]
                self._unanswered[command.id] = command
        member.wait()
        return member.ending

    def _hear(self, batch: list[Event]) -> None:
        """The group gives the answers, and those to `stop` and `quit` only when it has ended."""
        for listener in self.listeners:
            listener([event for event in batch if not isinstance(event, Answered | StateChanged)])
        for answer in (event for event in batch if isinstance(event, Answered)):
            command = self._unanswered.get(answer.id)
            if command is not None and command.action not in _FULFILLED_BY:
                del self._unanswered[answer.id]
                self.writer.answer(command, answer.text, ok=answer.ok)

    def _sum_up(self, ending: Ending) -> Ending:
        with writing_to(self.folder.table("fold")):
            warn = functools.partial(self.writer.alert, "report")
            self._report = folds.report(self.config, self.folder, self._done, warn)
        if self._report:
            self.writer.emit(Evaluated(epoch=0, seconds=0.0, cause="end", values=self._report))
        if ending.ended_by == "stop" and len(self._done) < len(self._numbers):
            share = f"{len(self._done)} of {len(self._numbers)} folds"
            return ending._replace(reason=f"{ending.reason} after {share}")
        return ending

    def _with_member(self, group: Status) -> Status:
        numbers, (number, read) = self._numbers, self._shown or (None, lambda: group)
        status = copy.copy(read())
        status.show_members(Members("fold", numbers, number))
        status.metrics, status.alerts = status.metrics | self._report, status.alerts | group.alerts
        status.actions = status.actions if status.live and group.live else group.actions
        for name in _OF_THE_GROUP:
            setattr(status, name, getattr(group, name))
        if not (group.state == "running" and status.state == "paused"):
            status.state, status.reason, status.exit_code = group.state, group.reason, group.exit_code
        if status.seconds_left is not None and number is not None:
            ahead = len(numbers) - 1 - numbers.index(number)
            status.seconds_left += ahead * (status.seconds + status.seconds_left)
        return status


def make_runner(claim: Claim, listeners: Sequence[Listener], began: float) -> Runner:
    """A config may stand for a cross-validation, and so may that of a sweep's trial."""
    kind = FoldsRunner if folds.numbers_of(claim.config) else TrainingRunner
    return kind(claim, listeners, began)


def start_runner(
    claim: Claim,
    listeners: Sequence[Listener] = (),
    began: float | None = None,
    before_torch: Callable[[], object] = lambda: None,
) -> Runner:
    """Returns at once."""
    runner = make_runner(claim, listeners, began or time.monotonic())
    runner.start(before_torch)
    return runner
