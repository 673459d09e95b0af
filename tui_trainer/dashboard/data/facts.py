"""All that the views show of a journal, apart from its curves, and what the names of scalars tell."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from tui_trainer.run import events
from tui_trainer.run.journal import Lineage
from tui_trainer.run.text import number

E = TypeVar("E", bound=events.Event)

_EPOCHS_KEPT = 50_000
_EPOCH_COLUMNS = 12
_READINGS_KEPT = 240
_PICTURES_KEPT = 32
_RECENT_TIMINGS = 10
_LOADER_BOUND = 0.3
_ROLES = {"info": "", "warning": "warning", "error": "bad"}
_SPLITS = ("train", "val", "quick")
_LEADING = {"loss": 0, "accuracy": 1, "lr": 3, "grad_norm": 4}  # 2 is for a split's other metrics


class EventLine(NamedTuple):
    step: int
    text: str
    role: str = ""
    kind: str = ""  # of several in a row that have the same kind, only the last is kept


class Facts:
    def __init__(self) -> None:
        self.epochs: deque[events.EpochEnded] = deque(maxlen=_EPOCHS_KEPT)  # with these columns only
        self.epoch_columns: list[str] = []
        self.event_lines: deque[EventLine] = deque(maxlen=100)
        self.checkpoints: dict[int, events.CheckpointInfo] = {}
        self.pictures: dict[str, events.Confusion | events.Image] = {}
        self.system: deque[events.System] = deque(maxlen=_READINGS_KEPT)
        self.timings: deque[events.Timing] = deque(maxlen=_READINGS_KEPT)
        self._latest: dict[type[events.Event], events.Event] = {}

    def latest(self, kind: type[E]) -> E | None:
        event = self._latest.get(kind)
        return event if isinstance(event, kind) else None

    @property
    def newest_checkpoints(self) -> list[events.CheckpointInfo]:
        return sorted(self.checkpoints.values(), key=lambda info: -info.step)

    @property
    def recent_timings(self) -> list[events.Timing]:
        return list(self.timings)[-_RECENT_TIMINGS:]

    @property
    def loader_share(self) -> float | None:
        """The share of the steps' time spent waiting for data, if that is what holds the run back."""
        data = sum(timing.data for timing in self.recent_timings)
        both = data + sum(timing.compute for timing in self.recent_timings)
        return data / both if data > _LOADER_BOUND * both else None

    def apply(self, event: events.Event) -> None:
        self._latest[type(event)] = event
        match event:
            case events.System():
                self.system.append(event)
            case events.Timing():
                self.timings.append(event)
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

    def _add_epoch(self, event: events.EpochEnded) -> None:
        columns, plan = self.epoch_columns, self.latest(events.Plan)
        if plan and plan.monitor in event.values and plan.monitor not in columns:
            columns.append(plan.monitor)
        if len(columns) < _EPOCH_COLUMNS:
            columns += in_reading_order(event.values.keys() - columns)[: _EPOCH_COLUMNS - len(columns)]
        if self.epochs and self.epochs[-1].epoch == event.epoch:
            self.epochs.pop()
        values = {name: event.values[name] for name in columns if name in event.values}
        self.epochs.append(replace(event, values=values))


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
            return EventLine(step, f"skipped: {cause}, {event.in_a_row} in a row", "warning", "skip")
        case events.Spike():
            text = f"loss spike: {number(event.loss)}, typically {number(event.typical)}"
            return EventLine(step, text, "warning", "spike")
        case events.Diagnosed():
            return EventLine(step, event.text, "bad")
        case events.StateChanged() if event.state not in events.LIVE_STATES:
            role = {"finished": "good", "interrupted": "warning"}.get(event.state, "bad")
            return EventLine(step, f"{event.state}: {event.reason}".removesuffix(": "), role)
    return None


def metric_of(name: str) -> str:
    """`val/ema/loss` is the metric `loss` of the split `val/ema`."""
    return name.rpartition("/")[2]


def split_of(name: str) -> str:
    return name.rpartition("/")[0]


def in_reading_order(names: Iterable[str]) -> list[str]:
    """Loss and accuracy lead, a metric's splits stand together, and one-off test scores come last."""

    def place(name: str) -> tuple[bool, int, str, int, int, str]:
        metric, split = metric_of(name), name.partition("/")[0]
        leading = _LEADING.get(metric, 2 if split in _SPLITS else 5)
        order = _SPLITS.index(split) if split in _SPLITS else len(_SPLITS)
        return split == "test", leading, metric, order, name.count("/"), name

    return sorted(names, key=place)


def main_metric(names: Iterable[str], monitor: str | None) -> str | None:
    """What stands beside the loss: accuracy, else what is monitored, else whatever else is scored."""
    metrics = {metric_of(name): None for name in names if name.partition("/")[0] in _SPLITS}
    choices = ("accuracy", metric_of(monitor or ""), *metrics)
    return next((metric for metric in choices if metric in metrics and metric != "loss"), None)
