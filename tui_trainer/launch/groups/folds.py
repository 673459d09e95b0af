"""Cross-validation: a run that trains nothing itself, and launches one for each fold inside its folder."""

import contextlib
import copy
import queue
from collections.abc import Callable
from typing import TYPE_CHECKING

from tui_trainer.config import Config
from tui_trainer.errors import LiveElsewhere, Refusal
from tui_trainer.launch.groups import fold_report
from tui_trainer.launch.resolve import folders
from tui_trainer.launch.resolve.choosing import choose_for, continue_run
from tui_trainer.launch.resolve.request import Claim, Request, Settled
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Answered, Evaluated, Event, StateChanged
from tui_trainer.run.outcome import DIVERGED, STOPPED_BY, Ending, left_by
from tui_trainer.run.status import Status
from tui_trainer.run.write.recorder import Recorder

if TYPE_CHECKING:
    from tui_trainer.launch.launch import Launch, Listener

Start = Callable[[Claim, tuple["Listener", ...]], "Launch"]

_ROUND_SECONDS = 0.05
_OF_THE_WHOLE = ("name", "launch", "host", "pid", "locked", "answers", "updated")


def has_folds(config: Config) -> bool:
    return config.settings.folds is not None and config.settings.folds.current is None


class Folds:
    """Commands go to the fold under way, and the whole's status shows that fold's figures."""

    def __init__(self, claim: Claim, recorder: Recorder, listeners: tuple["Listener", ...]) -> None:
        settings = claim.config.settings.folds
        assert settings is not None
        self.launch: Launch | None = None
        self._claim, self._recorder, self._listeners = claim, recorder, listeners
        self._k = settings.k
        self._numbers = settings.only or list(range(1, settings.k + 1))
        self._shown: tuple[int, Callable[[], Status]] | None = None
        self._unanswered: dict[str, Command] = {}
        self._report: dict[str, float] = {}
        recorder.refine = self._with_fold

    def train(self, start: Start, accept: Callable[[], None]) -> Ending:
        """`accept` is called once a fold has shown that nothing refuses the config."""
        _refuse_shared_state(self._claim.config)
        done: list[int] = []
        for number in self._numbers:
            early = self._train_fold(number, start, accept)
            if early is None:
                done.append(number)
                fold = self._claim.folder.fold(number)
                self._claim.folder.keep(fold.identity_file, fold.config, fold.journal, fold.model)
            if (early := early or self._ending_asked_for()) is not None:
                break
        ending = early or Ending("finished", f"trained {len(done)} folds", 0)
        if ending.state == "finished":
            ending = self._sum_up(done, ending)
        self._answer_the_rest(ending)
        return ending

    def _train_fold(self, number: int, start: Start, accept: Callable[[], None]) -> Ending | None:
        """None if the next fold should follow."""
        chosen = self._choose(number)
        if isinstance(chosen, Settled):
            status = chosen.status
            if status.live:
                raise LiveElsewhere(f"{chosen.folder} is training in another process")
            for level, words in chosen.notes:
                self._recorder.say(f"fold {number} has ended; {words}", level)
            self._shown = number, lambda: status
            self._recorder.move_to(status.step)
            accept()
            if status.state == "diverged":
                return Ending("diverged", f"fold {number}: {status.reason}", DIVERGED)
            return None
        self._recorder.say(f"fold {number} ({self._numbers.index(number) + 1} of {len(self._numbers)})")
        self._recorder.scribe.write_events()
        chosen.group = self._claim.folder
        launch = self.launch = start(chosen, (self._hear,))
        self._shown = number, launch.status
        stop = self._steer(launch, accept)
        ending = launch.ending
        assert ending is not None
        self._recorder.move_to(launch.status().step)
        if launch.accepted:
            accept()
        if ending.state == "finished":
            self._recorder.say(f"fold {number} finished at step {launch.status().step}: {ending.reason}")
            return ending if stop and ending.reason.startswith(STOPPED_BY) else None
        is_about_the_fold = launch.accepted and ending.state != "interrupted"
        return ending._replace(reason=f"fold {number}: {ending.reason}") if is_about_the_fold else ending

    def _choose(self, number: int) -> Claim | Settled:
        claim, folder = self._claim, self._claim.folder.fold(number)
        config = claim.config.with_values({"folds": {"k": self._k, "only": None, "current": number}})
        if folder.holds_run():
            # The whole is being continued, so the fold that ended it goes on, even if it was stopped by hand.
            before = claim.previous or Status()
            ended_it = before.fold == number and (
                before.state == "diverged" or before.reason.startswith(STOPPED_BY)
            )
            return continue_run(folder, config, claim.origin, by_resume=ended_it)
        chosen = choose_for(config, Request(run_dir=folder.path))
        with folders.writing_to(folder.path):
            folders.inherit_sources(claim.folder, folder)
        return chosen

    def _steer(self, launch: "Launch", accept: Callable[[], None]) -> bool:
        """Passes commands on until the fold ends. True if one of them was `stop`."""
        waiting, stop = list(self._unanswered.values()), False
        while launch.ending is None:
            if launch.accepted and self._recorder.status().state == "starting":
                accept()
                self._recorder.emit(StateChanged(state="running"))
            for command in waiting:
                self._unanswered[command.id] = command
                stop |= command.action == "stop"
                with contextlib.suppress(Refusal):  # it has just ended, and the next fold gets the command
                    launch.send(command)
            waiting = []
            with contextlib.suppress(queue.Empty):
                waiting = [self._recorder.commands.get(timeout=_ROUND_SECONDS)]
        self._unanswered |= {command.id: command for command in waiting}
        launch.wait()
        return stop

    def _hear(self, batch: list[Event]) -> None:
        """The whole gives the answers, and those to `stop` and `quit` only when it has ended."""
        for listener in self._listeners:
            listener([event for event in batch if not isinstance(event, Answered | StateChanged)])
        for event in batch:
            if not isinstance(event, Answered) or (command := self._unanswered.get(event.id)) is None:
                continue
            if command.action not in ("stop", "quit"):
                del self._unanswered[event.id]
                self._recorder.answer(command, event.text, ok=event.ok)

    def _ending_asked_for(self) -> Ending | None:
        """By a command that met a fold just as it ended by itself."""
        if self._shown is not None and self._shown[0] == self._numbers[-1]:
            return None
        for command in self._unanswered.values():
            if command.action == "quit":
                return left_by(command.source)
            if command.action == "stop":
                return Ending("finished", f"{STOPPED_BY} {command.source}", 0)
        return None

    def _sum_up(self, done: list[int], ending: Ending) -> Ending:
        folder, settings = self._claim.folder, self._claim.config.settings
        scores = {number: fold_report.scores_of(folder.fold(number), settings) for number in done}
        if len(done) < len(self._numbers):
            ending = ending._replace(
                reason=f"{ending.reason} after {len(done)} of {len(self._numbers)} folds"
            )
        with folders.writing_to(folder.fold_table):
            fold_report.write_table(folder.fold_table, scores)
        self._report = fold_report.statistics(scores)
        if self._report:
            self._recorder.emit(Evaluated(epoch=0, seconds=0.0, cause="end", values=self._report))
        return ending

    def _answer_the_rest(self, ending: Ending) -> None:
        late = [self._recorder.commands.get() for _ in range(self._recorder.commands.qsize())]
        for command in [*self._unanswered.values(), *late]:
            fulfilled = {"stop": ("finished",), "quit": ("finished", "interrupted", "diverged")}
            ok = ending.state in fulfilled.get(command.action, ())
            self._recorder.answer(
                command, f"{ending.state if ok else 'not carried out'}: {ending.reason}", ok=ok
            )

    def _with_fold(self, whole: Status) -> Status:
        whole.folds = self._numbers
        if self._shown is None:
            return whole
        number, read = self._shown
        status = copy.copy(read())
        status.fold, status.folds = number, self._numbers
        status.metrics, status.alerts = status.metrics | self._report, status.alerts | whole.alerts
        for name in _OF_THE_WHOLE:
            setattr(status, name, getattr(whole, name))
        if not (whole.state == "running" and status.state == "paused"):
            status.state, status.reason, status.exit_code = whole.state, whole.reason, whole.exit_code
        status.ended_by, status.actions = whole.ended_by, whole.actions and (status.actions or whole.actions)
        if status.seconds_left is not None:
            ahead = len(self._numbers) - 1 - self._numbers.index(number)
            status.seconds_left += ahead * (status.seconds + status.seconds_left)
        return status


def _refuse_shared_state(config: Config) -> None:
    """A live object would carry what it learnt into the next fold."""
    settings = config.settings
    parts = {name: getattr(settings, name) for name in ("model", "loss", "step", "optimizer", "scheduler")}
    for key, part in (
        parts | {f"callbacks.{name}": part for name, part in settings.callbacks.items()}
    ).items():
        if config.is_live(part) and hasattr(part, "state_dict") and (key != "loss" or _learns(part)):
            raise config.error(key, "each fold builds its own, so give a class or a function, not an object")


def _learns(loss: object) -> bool:
    return not hasattr(loss, "parameters") or next(loss.parameters(), None) is not None
