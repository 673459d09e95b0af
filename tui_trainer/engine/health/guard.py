"""What follows from a step that went wrong: counting it, explaining it, and giving up."""

import time
from dataclasses import dataclass
from typing import Any

from tui_trainer.config.sections import NanSettings
from tui_trainer.engine.data.feed import Draw, Feed
from tui_trainer.engine.data.indexed import Split
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.forward import Pass
from tui_trainer.engine.health import saved_batch
from tui_trainer.engine.health.diagnosis import TRIES, Diagnoser, Finding
from tui_trainer.engine.outcome import Outcome
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.step import Step
from tui_trainer.engine.task import Task
from tui_trainer.run.events import Diagnosed, Skipped, Spike
from tui_trainer.run.text import of_turn

# Searching for samples and saving weights take time, and a NaN in every other batch must not slow a run.
_THOROUGH_AT_FIRST = 10
_THOROUGH_EVERY_SECONDS = 600.0
_NON_FINITE = ("loss", "gradient")
_SETTLING_STEPS = 5
_MEMORY = 0.95
_LONGEST_SPIKE = 100  # steps; after that the high loss is the new level
# Near zero a loss varies tenfold from batch to batch, so the level is at least this share of the first.
_FLOOR = 0.05


@dataclass
class Health:
    in_a_row: int = 0
    explained: bool = False  # whether this streak has had its diagnosis
    spike_steps: int = 0
    level: float = 0.0  # a moving mean of the loss, without the spikes
    first_loss: float = 0.0
    seen: int = 0
    swings: bool = False  # a turn's loss may, and cross zero too: its level is the largest size it has had

    @property
    def calm(self) -> bool:
        return not self.in_a_row and not self.spike_steps

    def begins_spike(self, loss: float, factor: float | None) -> bool:
        """Takes in one finite loss."""
        loss = max(abs(loss), 1.0) if self.swings else loss
        if factor is not None and self.seen >= _SETTLING_STEPS:
            # A run that is blowing up still has some lower losses, and those must not pass for its recovery.
            limit = factor**0.5 if self.spike_steps else factor
            margin = (limit - 1) * max(abs(self.level), _FLOOR * abs(self.first_loss))
            if margin and loss - self.level > margin:
                self.spike_steps += 1
                if self.spike_steps <= _LONGEST_SPIKE:
                    return self.spike_steps == 1
                self.level = loss
        if not self.seen:
            self.first_loss = loss
        self.seen += 1
        self.spike_steps = 0
        weight = loss > self.level if self.swings else max(1 - _MEMORY, 1 / self.seen)
        self.level += (loss - self.level) * weight
        return False

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Divergence(Exception):
    """The run should go back to a healthy checkpoint. If it cannot, a `fatal` one ends it."""

    def __init__(self, reason: str, *, fatal: bool) -> None:
        super().__init__(reason)
        self.fatal = fatal


@dataclass(eq=False)
class Guard:
    env: Environment
    task: Task
    step: Step
    feed: Feed
    progress: Progress

    def __post_init__(self) -> None:
        self.health = {one.turn: Health(swings=one.turn is not None) for one in self.step.learners}
        self._diagnosed: Diagnosed | None = None  # until its step is logged
        self._diagnoses = 0
        self._last_thorough = 0.0

    def diagnose(self, outcome: Outcome, settings: NanSettings) -> None:
        """Of the first non-finite step of a streak, while that step is still the one under way."""
        turn = next(reversed([*outcome.turns]), None)
        if outcome.skipped in _NON_FINITE and settings.diagnose and not self.health[turn].explained:
            self.health[turn].explained = True
            self._diagnosed = self._diagnosis(outcome.window.draws, turn, settings.keep_batches)

    def review(self, outcome: Outcome, settings: NanSettings) -> None:
        """After each step is logged. Raises `Divergence`."""
        if not outcome.turns:
            self._review(outcome, None, settings)
        for turn, own in outcome.turns.items():
            self._review(own, turn, settings)

    def _review(self, outcome: Outcome, turn: str | None, settings: NanSettings) -> None:
        health, within = self.health[turn], "" if turn is None else f" in turn {turn}"
        if outcome.applied:
            health.in_a_row, health.explained = 0, False
            if health.begins_spike(outcome.totals.loss, settings.spike_factor):
                self.env.reporter.emit(Spike(loss=outcome.totals.loss, typical=health.level, turn=turn))
                if settings.rollback_on_spike:
                    raise Divergence(f"the loss spiked{within}", fatal=False)
        elif outcome.skipped is not None:
            health.in_a_row += outcome.skipped != "overflow"
            self.env.reporter.emit(Skipped(cause=outcome.skipped, in_a_row=health.in_a_row, turn=turn))
            if self._diagnosed is not None:
                self.env.reporter.emit(self._diagnosed)
                self._diagnosed = None
            if settings.detect_anomaly and outcome.skipped in _NON_FINITE:
                fault = f"the {outcome.skipped} is not finite{within}"
                raise FloatingPointError(f"{fault}, and nan.detect_anomaly is on")
            if health.in_a_row >= settings.max_in_a_row:
                is_finite = outcome.skipped == "norm"
                cause = "too large a gradient" if is_finite else f"a non-finite {outcome.skipped}"
                reason = f"{health.in_a_row} steps in a row were skipped{within}, the last for {cause}"
                raise Divergence(reason, fatal=True)

    def _diagnosis(self, draws: list[Draw], turn: str | None, keep: int) -> Diagnosed:
        ranks, step, thorough = self.env.ranks, self.progress.current_step, self._may_be_thorough()
        findings = ranks.gather(self._examine(draws, turn, TRIES if thorough else 0))
        where = f"step {step}{of_turn(turn)}"
        if (found := next(filter(None, findings), None)) is None:
            text = f"{where}: the non-finite value did not appear when the batch was run again"
            text += "; of a sharded model, only the forward pass is searched" if ranks.shards else ""
            return Diagnosed(place="unknown", name="", samples=[], text=text)
        finding, saved = found
        with_weights = thorough and finding.place != "input" and not ranks.shards
        keep = keep if ranks.leads else 0
        file = saved_batch.save(saved, self.task, self.progress, keep=keep, with_weights=with_weights)
        where += f", rank {saved['rank']}" if ranks.size > 1 else ""
        text = f"{where}: {finding.explain(saved['samples'])}"
        text += f"; the batch is saved as {file}" if file else ""
        samples = finding.among(saved["samples"])
        return Diagnosed(place=finding.place, name=finding.name, samples=samples, text=text, file=file)

    def _may_be_thorough(self) -> bool:
        self._diagnoses, now = self._diagnoses + 1, time.monotonic()
        if self._diagnoses > _THOROUGH_AT_FIRST and now - self._last_thorough < _THOROUGH_EVERY_SECONDS:
            return False
        self._last_thorough = now
        return True

    def _examine(
        self, draws: list[Draw], turn: str | None, tries: int
    ) -> tuple[Finding, saved_batch.SavedBatch] | None:
        rank, seed, splitter = self.env.ranks.rank, self.env.seeder.seed, self.step.splitter
        passes = (
            (Pass(index, piece, rank, turn), draw)
            for index, whole in enumerate(draws)
            for piece, draw in enumerate(splitter.cut(whole, splitter.pieces()))
        )
        found = ((place, draw, self._finding(place, draw, tries)) for place, draw in passes)
        for place, draw, finding in list(found) if self.env.ranks.shards else found:  # shards run in step
            if finding is not None and not draw.padding:
                saved = place._asdict() | {"seed": seed, "samples": self._samples(draw)}
                return finding, saved | saved_batch.pack(draw.batch)
        return None

    def _finding(self, place: Pass, draw: Draw, tries: int) -> Finding | None:
        diagnoser = Diagnoser(self.task, self.step, place, tries)
        try:
            if self.env.ranks.shards:
                return diagnoser.examine_in_one_pass(draw.batch)
            with self.task.wrapper.bypassed():
                return None if draw.padding else diagnoser.examine(draw.batch)
        except Exception as error:  # a diagnosis must never end a run
            return Finding("unknown", "", f"a batch that could not be run again ({error})")

    def _samples(self, draw: Draw) -> list[int]:
        """A batch's indexes into the data set as the user built it. Empty where rows are not samples."""
        feed = self.feed
        if draw.indices is None or (feed.options.batch_size is None and feed.options.batch_sampler is None):
            return []
        places = feed.dataset.indices if isinstance(feed.dataset, Split) else None
        indices = [int(index) for index in draw.indices if hasattr(index, "__index__")]
        return indices if places is None else [int(places[index]) for index in indices]
