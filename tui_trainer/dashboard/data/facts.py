"""All that the views show of a journal, apart from its curves."""

from collections import deque
from typing import NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from tui_trainer.run import events
from tui_trainer.run.journal import AnyEvent, Lineage
from tui_trainer.run.names import by_importance, is_rate, outer_rates
from tui_trainer.run.text import number, of_turn

E = TypeVar("E", bound=events.Event)

_ROWS_KEPT = 50_000
_MOST_COLUMNS = 12
_READINGS_KEPT = 240
_PICTURES_KEPT = 32
_ROLES = {"info": "", "warning": "warning", "error": "bad"}


class EventLine(NamedTuple):
    step: int
    text: str
    role: str = ""
    kind: str = ""  # of several in a row that have the same kind, only the last is kept


class TableRow(NamedTuple):
    """Of an epoch, or of an evaluation in a run that has those every N steps, or of both."""

    step: int
    epoch: int | None  # that ends here
    seconds: float
    values: dict[str, float]  # of the table's columns only
    place: tuple[int, int]  # the segment and seq of its first event


class SavedFacts(Struct):
    epochs: list[events.EpochEnded]
    rows: list[TableRow]
    columns: list[str]
    by_steps: bool
    scored: set[str]
    seen: dict[str, float]
    event_lines: list[EventLine]
    checkpoints: dict[int, events.CheckpointInfo]
    pictures: dict[str, events.Confusion | events.Image]
    system: list[events.System]
    timings: list[events.Timing]
    latest: list[AnyEvent]


class Facts:
    def __init__(self) -> None:
        self.epochs: deque[events.EpochEnded] = deque(maxlen=_ROWS_KEPT)  # without their values
        self.rows: deque[TableRow] = deque(maxlen=_ROWS_KEPT)
        self.columns: list[str] = []
        self.by_steps = False  # whether evaluations have rows of their own
        self._scored: set[str] = set()  # the names that they have given
        self._seen: dict[str, float] = {}  # all that rows have had
        self.event_lines: deque[EventLine] = deque(maxlen=100)
        self.checkpoints: dict[int, events.CheckpointInfo] = {}
        self.pictures: dict[str, events.Confusion | events.Image] = {}
        self.system: deque[events.System] = deque(maxlen=_READINGS_KEPT)
        self.timings: deque[events.Timing] = deque(maxlen=_READINGS_KEPT)
        self._latest: dict[type[events.Event], events.Event] = {}

    def saved(self) -> SavedFacts:
        return SavedFacts(
            epochs=list(self.epochs),
            rows=list(self.rows),
            columns=self.columns,
            by_steps=self.by_steps,
            scored=self._scored,
            seen=self._seen,
            event_lines=list(self.event_lines),
            checkpoints=self.checkpoints,
            pictures=self.pictures,
            system=list(self.system),
            timings=list(self.timings),
            latest=list(self._latest.values()),
        )

    def restore(self, saved: SavedFacts) -> None:
        """Into one that is still empty."""
        self.epochs += saved.epochs
        self.rows += saved.rows
        self.event_lines += saved.event_lines
        self.system += saved.system
        self.timings += saved.timings
        self.columns, self.by_steps = saved.columns, saved.by_steps
        self._scored, self._seen = saved.scored, saved.seen
        self.checkpoints, self.pictures = saved.checkpoints, saved.pictures
        self._latest = {type(event): event for event in saved.latest}

    def latest(self, kind: type[E]) -> E | None:
        event = self._latest.get(kind)
        return event if isinstance(event, kind) else None

    @property
    def newest_checkpoints(self) -> list[events.CheckpointInfo]:
        return sorted(self.checkpoints.values(), key=lambda info: -info.step)

    def apply(self, event: events.Event) -> None:
        self._latest[type(event)] = event
        match event:
            case events.System():
                self.system.append(event)
            case events.Timing():
                self.timings.append(event)
            case events.Launched(config=settings) | events.Steered(settings=settings):
                self.by_steps = self.by_steps or bool(settings.get("evaluation.every_steps"))
            case events.Evaluated(cause="start" | "schedule" | "end") if self.by_steps:
                self._scored.update(event.values)
                self._add_row(event, event.values)  # older runs have no `Scored` to complete it
            case events.Scored():
                self.by_steps = True
                self._add_row(event, event.values)
            case events.EpochEnded():
                self._add_epoch(event)
            case events.Confusion() | events.Image():
                self.pictures[event.name] = event
                if len(self.pictures) > _PICTURES_KEPT:
                    del self.pictures[min(self.pictures.values(), key=lambda picture: picture.seq).name]
            case events.Checkpoints():
                for step in event.removed:
                    self.checkpoints.pop(step, None)
                self.checkpoints.update({info.step: info for info in event.saved})
        if line := _event_line(event):
            if line.kind and self.event_lines and self.event_lines[-1].kind == line.kind:
                self.event_lines.pop()
            self.event_lines.append(line)

    def keep_line(self, lineage: Lineage) -> None:
        """Forget what describes a model that a rewind undid."""
        if (stats := self.latest(events.LayerStats)) and not lineage.survives(stats.segment, stats.seq):
            del self._latest[events.LayerStats]
        self.pictures = {
            name: shown for name, shown in self.pictures.items() if lineage.survives(shown.segment, shown.seq)
        }
        while self.epochs and not lineage.survives(self.epochs[-1].segment, self.epochs[-1].seq):
            self.epochs.pop()
        while self.rows and not lineage.survives(*self.rows[-1].place):
            self.rows.pop()

    def _add_epoch(self, event: events.EpochEnded) -> None:
        if self.epochs and self.epochs[-1].epoch == event.epoch:
            self.epochs.pop()
        self.epochs.append(replace(event, values={}))
        # Its scores may be from the middle of the epoch, and have had their row.
        self._add_row(
            event, {name: value for name, value in event.values.items() if name not in self._scored}
        )

    def _add_row(
        self, event: events.Evaluated | events.Scored | events.EpochEnded, values: dict[str, float]
    ) -> None:
        monitor = plan.monitor if (plan := self.latest(events.Plan)) else None
        if values.keys() - self._seen.keys() or (monitor in values and monitor not in self.columns):
            self._seen |= values
            rates = [*(outer_rates(self._seen)[:1] or ["lr"]), monitor]  # of several groups, the highest
            names = (
                name for name in by_importance(self._seen, monitor) if name in rates or not is_rate(name)
            )
            self.columns = list(names)[:_MOST_COLUMNS]
        ends = isinstance(event, events.EpochEnded) and (event.complete or not self.by_steps)
        epoch = event.epoch if ends else None
        kept = {name: values[name] for name in self.columns if name in values}
        row = TableRow(event.step, epoch, event.seconds, kept, (event.segment, event.seq))
        if self.rows and (last := self.rows[-1]).step == row.step and last.epoch in (None, epoch):
            row = row._replace(values=kept | last.values, place=self.rows.pop().place)
        self.rows.append(row)


def _event_line(event: events.Event) -> EventLine | None:
    step = event.step
    match event:
        case events.Message():
            return EventLine(step, event.text[:500], _ROLES[event.level])
        case events.Answered():
            asked = f"{event.command}: " if event.command.startswith("lr ") or not event.ok else ""
            return EventLine(step, asked + event.text, "accent" if event.ok else "warning")
        case events.NewBest():
            return EventLine(step, f"best {event.name} {number(event.value)}", "good", "best")
        case events.Skipped() if event.cause != "overflow":
            cause = "gradient too large" if event.cause == "norm" else f"non-finite {event.cause}"
            return EventLine(
                step, f"skipped{of_turn(event.turn)}: {cause}, {event.in_a_row} in a row", "warning", "skip"
            )
        case events.NonFinite():
            return EventLine(step, f"non-finite {event.cause}, {event.in_a_row} in a row", "warning", "skip")
        case events.Spike():
            text = f"loss spike{of_turn(event.turn)}: {number(event.loss)}, typically {number(event.typical)}"
            return EventLine(step, text, "warning", "spike")
        case events.Diagnosed():
            return EventLine(step, event.text, "bad")
        case events.StateChanged() if event.state not in events.LIVE_STATES:
            role = {"finished": "good", "interrupted": "warning"}.get(event.state, "bad")
            return EventLine(step, f"{event.state}: {event.reason}".removesuffix(": "), role)
    return None
