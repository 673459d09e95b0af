"""What a step calls for: evaluations, the monitor's verdict, and the end of an epoch with its row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tui_trainer.config import Config
from tui_trainer.config.schema import Settings
from tui_trainer.engine.callbacks.hooks import Hooks
from tui_trainer.engine.data.feed import Feed
from tui_trainer.engine.data.sets import Data
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.evaluation.evaluator import Evaluator
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.evaluation.monitor import Monitor, missing_monitor
from tui_trainer.engine.evaluation.totals import Totals
from tui_trainer.engine.optim.rate import LearningRate
from tui_trainer.engine.outcome import Outcome
from tui_trainer.engine.plan import Planner
from tui_trainer.engine.progress import Progress
from tui_trainer.errors import Refusal
from tui_trainer.run.events import EpochEnded, Evaluated, NewBest, Scored

Cause = Literal["schedule", "start", "request", "quick", "end", "test"]
_ACTIVITIES = {"test": "testing", "quick": ""}


@dataclass(eq=False)
class Epochs:
    env: Environment
    data: Data
    evaluator: Evaluator
    metrics: Metrics
    monitor: Monitor
    rates: list[LearningRate]
    hooks: Hooks
    progress: Progress
    planner: Planner

    def __post_init__(self) -> None:
        # What the last step still calls for, in this order. A run can be saved and left in between.
        self._due: list[str] = []
        self._totals = Totals()  # of the epoch under way
        self._row: dict[str, float] = {}  # what else its row of the epoch table will hold
        self._recent, self._recent_seconds = Totals(), 0.0  # since the last evaluation, if those go by steps
        self._rates: dict[str, float] = {}  # the last step's; once groups have differed, each one's for good
        self._late_metrics: list[str] = []  # added to the config after it began
        self._evaluated_at: int | None = None  # the step of the last scheduled evaluation
        self._steps_per_epoch = self.planner.first_epoch_steps
        self._evaluations = 0

    @property
    def settled(self) -> bool:
        return not self._due

    @property
    def closing(self) -> bool:
        """Whether the epoch's steps are done, and its end is still due."""
        return "epoch" in self._due

    @property
    def position(self) -> tuple[int, ...]:
        """Changes with all that a checkpoint should follow."""
        return self.progress.step, self.progress.epoch, len(self._due), self._evaluations

    def before_training(self, settings: Settings) -> None:
        self._due = ["start"] if settings.evaluation.at_start else []

    def after_step(self, outcome: Outcome, settings: Settings) -> None:
        """Logs the step, and lists what it calls for."""
        progress, metrics, evaluation = self.progress, self.metrics.training, settings.evaluation
        totals, before, now = outcome.totals, progress.seconds, progress.clock()
        if outcome.skipped != "loss":
            self._totals.add(totals, metrics)
            if evaluation.every_steps:
                self._recent.add(totals, metrics)
                self._recent_seconds += now - before
        values = totals.values("train", metrics)
        earlier, groups = self._rates, outcome.group_rates
        self._rates = {} if outcome.rate is None else {"lr": outcome.rate}
        if groups and (outcome.turns or earlier.keys() - {"lr"} or len(set(groups.values())) > 1):
            self._rates |= groups
        self._row |= self._rates
        values |= self._rates
        values["grad_norm"] = outcome.grad_norm
        for name, turn in outcome.turns.items():
            values[f"grad_norm/{name}"] = turn.grad_norm
        if logged := self.hooks.take_logged():
            self._row |= logged
            values |= logged
        self.env.reporter.log_step(
            progress.step, progress.epoch + 1, totals.samples, now, values, totals.tokens
        )
        for rate in self.rates:
            rate.after_step(progress.step)
        if is_due(progress.step, evaluation.quick_every_steps) and self.data.val:
            self._due.append("quick")
        if is_due(progress.step, evaluation.every_steps):
            self._due.append("schedule")
        per_epoch = settings.train.steps_per_epoch
        if self.data.train.pass_is_over if per_epoch is None else progress.epoch_steps >= per_epoch:
            self.after_last_step(settings)

    def after_last_step(self, settings: Settings) -> None:
        progress = self.progress
        if not progress.epoch_steps:
            raise Refusal(f"data.train gives no batch in epoch {progress.epoch + 1}")
        self.hooks.epoch_end()
        self._row |= self.publish_logged()
        is_scored = "schedule" in self._due or self._evaluated_at == progress.step
        if is_due(progress.epoch + 1, settings.evaluation.every_epochs) and not is_scored:
            self._due.append("schedule")
        self._due.append("epoch")

    def settle(self, config: Config) -> None:
        """Does the first thing that is due. If that raises, as `Interrupted` for a `quit`, it stays due."""
        match self._due[0]:
            case "start":  # training may never beat the weights that it starts from
                values = self.evaluate("start", self.data.val)
                value = self.env.ranks.share(lambda: values.get(self.monitor.name))
                if value is not None and self.monitor.compete(value, self.progress.step):
                    self._announce_best(value)
            case "quick":
                self.evaluate("quick", {"quick": next(iter(self.data.val.values())).preview()})
            case "schedule":
                self._row |= self.evaluate("schedule", self.data.val)
                self._announce_row(config.settings, self._row, self._consult_monitor(config))
            case "epoch":
                self._close_epoch(config.settings)
        del self._due[0]

    @property
    def can_fail_whole(self) -> bool:
        """Whether a fault in what is due next would leave a state that is fit to save."""
        return self._due[:1] != ["epoch"]

    def evaluate(self, cause: Cause, feeds: Mapping[str, Feed]) -> dict[str, float]:
        self.env.reporter.activity = _ACTIVITIES.get(cause, "evaluating")
        try:
            with self.env.timer.timing("evaluation"):
                values = self.evaluator(feeds) | self.hooks.take_logged() if feeds else {}
        finally:
            self.env.reporter.activity = ""
        self._evaluations += 1
        return self._publish(cause, values)

    def publish_logged(self) -> dict[str, float]:
        """What callbacks logged outside a step."""
        return self._publish("callback", self.hooks.take_logged())

    def _publish(self, cause: Cause | Literal["callback"], values: dict[str, float]) -> dict[str, float]:
        if values:
            epoch, seconds = self.progress.current_epoch, self.progress.clock()
            self.env.reporter.emit(Evaluated(epoch=epoch, seconds=seconds, cause=cause, values=values))
        return values

    def after_training(self, settings: Settings) -> bool:
        """Scores the last step, unless that is done, and gives a begun epoch its row. True for a new best."""
        progress, row, is_best = self.progress, self._whole_row(), False
        if self._evaluated_at != progress.step:
            row |= (scores := self.evaluate("end", self.data.val))
            value = self.env.ranks.share(lambda: row.get(self.monitor.name, float("nan")))
            if is_best := self.monitor.is_better(value):
                self._announce_best(value)
            self._announce_row(settings, self._rates | self._row | scores, is_best)
        if progress.epoch_steps:
            self.env.reporter.emit(
                EpochEnded(epoch=progress.epoch + 1, values=row, seconds=progress.clock(), complete=False)
            )
        return is_best

    def _whole_row(self) -> dict[str, float]:
        """The epoch under way, as the epoch table shows it."""
        metrics = [metric for metric in self.metrics.training if metric.name not in self._late_metrics]
        return _in_order(self._totals.values("train", metrics), self._row)

    def _announce_row(self, settings: Settings, rest: dict[str, float], is_best: bool) -> None:
        """Where evaluations go by epochs, the epoch's row says it all."""
        recent, seconds = self._recent, self._recent_seconds
        if settings.evaluation.every_steps:
            values = _in_order(recent.values("train", self.metrics.training), rest)
            # A monitored mean of training is the epoch's so far, and the row must show what was judged.
            values |= {
                name: value
                for name, value in self._whole_row().items()
                if name == self.monitor.name and name not in rest
            }
            self.env.reporter.emit(
                Scored(
                    epoch=self.progress.current_epoch,
                    values=values,
                    seconds=self.progress.clock(),
                    best=is_best,
                    samples_per_second=recent.samples / seconds if seconds else None,
                    tokens_per_second=recent.tokens / seconds if recent.tokens and seconds else None,
                )
            )
        self._recent, self._recent_seconds = Totals(), 0.0

    def _consult_monitor(self, config: Config) -> bool:
        """True for a new best."""
        monitor, awaited, is_best = self.monitor, config.settings.stop.wait_for, False
        row, target_counts = self.env.ranks.share(  # what a callback logs may differ by rank
            lambda: (self._whole_row(), awaited is None or bool(self.hooks.callbacks[awaited].done))
        )
        split, _, figure = monitor.name.partition("/")
        is_late = split == "train" and figure.partition("/")[0] in self._late_metrics
        if monitor.name in row or not is_late:
            turn = figure.partition("/")[0]
            has_rested = turn in config.settings.turns and f"{turn}/loss" not in self._totals.means
            if monitor.name not in row and (split != "train" or (self._totals.count and not has_rested)):
                raise missing_monitor(config, monitor.name, row)
            value = row.get(monitor.name, float("nan"))  # every step was skipped, or its turn had none
            for rate in self.rates:
                rate.after_evaluation(value, afresh=monitor.replaced is not None)
            if is_best := monitor.record(value, self.progress.step, target_counts=target_counts):
                self._announce_best(value)
        self._evaluated_at = self.progress.step
        return is_best

    def _announce_best(self, value: float) -> None:
        self.env.reporter.emit(
            NewBest(epoch=self.progress.current_epoch, name=self.monitor.name, value=value)
        )

    def _close_epoch(self, settings: Settings) -> None:
        progress = self.progress
        self.env.reporter.emit(
            EpochEnded(epoch=progress.epoch + 1, values=self._whole_row(), seconds=progress.clock())
        )
        progress.end_epoch()
        self._totals, self._row, self._late_metrics = Totals(), {}, []
        for rate in self.rates:
            rate.after_epoch()
        self.data.refresh()
        if settings.train.steps_per_epoch is None:
            self.data.train.next_pass()
        if (plan := self.planner.plan(settings)).steps_per_epoch != self._steps_per_epoch:
            self._steps_per_epoch = plan.steps_per_epoch
            self.env.reporter.emit(plan)

    def add_metrics(self, names: set[str]) -> None:
        """A metric that has missed a part of the epoch gives no figure for the whole of it."""
        for name in names:
            self._recent.tallies.pop(name, None)
        if self.progress.epoch_steps:
            self._late_metrics = sorted({*self._late_metrics, *names})
            for name in names:
                self._totals.tallies.pop(name, None)

    def forget_score(self) -> None:
        """A new monitor has not seen the last step."""
        self._evaluated_at = None

    def state_dict(self) -> dict[str, Any]:
        return self.progress.state_dict() | {
            "owed": self._due,
            "totals": self._totals.state_dict(),
            "row": self._row,
            "recent": [self._recent.state_dict(), self._recent_seconds],
            "rates": self._rates,
            "late_metrics": self._late_metrics,
            "evaluated_at": self._evaluated_at,
            "surplus_steps": self.planner.surplus_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress.load_state_dict(state)
        self._due, self._row, self._evaluated_at = state["owed"], state["row"], state["evaluated_at"]
        self._late_metrics = state.get("late_metrics", [])
        self.planner.surplus_steps = state.get("surplus_steps", 0)
        self._rates = state.get("rates", {})
        self._totals, self._recent = Totals(), Totals()
        self._totals.load_state_dict(state["totals"])
        recent, self._recent_seconds = state.get("recent", (Totals().state_dict(), 0.0))
        self._recent.load_state_dict(recent)


def _in_order(means: dict[str, float], rest: dict[str, float]) -> dict[str, float]:
    """The rate, training's means, what else was logged, and last the groups' rates."""
    row = {name: value for name, value in rest.items() if name == "lr"} | means | rest
    return dict(sorted(row.items(), key=lambda item: item[0].startswith("lr/")))


def is_due(count: int, every: int | None) -> bool:
    return every is not None and count % every == 0
