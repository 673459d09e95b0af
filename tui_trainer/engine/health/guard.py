"""What follows from a step that went wrong: counting it, explaining it, and giving up."""

import time

from tui_trainer.engine.data.feed import Draw
from tui_trainer.engine.data.fetch import Share
from tui_trainer.engine.data.window import Window
from tui_trainer.engine.health import saved_batch
from tui_trainer.engine.health.diagnosis import TRIES, Examiner
from tui_trainer.engine.health.probing import Finding
from tui_trainer.engine.job import Job
from tui_trainer.engine.step import Outcome
from tui_trainer.run.events import Diagnosed, Skipped, Spike

# Searching for samples and saving weights take time, and a NaN in every other batch must not slow a run.
_THOROUGH_AT_FIRST = 10
_THOROUGH_EVERY_SECONDS = 600.0
_NON_FINITE = ("loss", "gradient")


class Trouble(Exception):
    """The run should go back to a healthy checkpoint. If it cannot, `fatal` trouble ends it."""

    def __init__(self, reason: str, *, fatal: bool) -> None:
        super().__init__(reason)
        self.fatal = fatal


class Guard:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._diagnoses = 0
        self._last_thorough = 0.0

    def diagnose(self, window: Window, outcome: Outcome) -> Diagnosed | None:
        """For the first non-finite step of a streak, while that step is still the one under way."""
        job = self._job
        if outcome.skipped not in _NON_FINITE or job.health.explained or not job.settings.nan.diagnose:
            return None
        job.health.explained, thorough = True, self._may_be_thorough()
        findings = job.ranks.gather(self._examine(window, TRIES * thorough))
        rank, found = next(((rank, found) for rank, found in enumerate(findings) if found), (0, None))
        step = job.progress.step + 1
        if found is None:
            text = f"step {step}: the non-finite value did not appear when the batch was run again"
            return Diagnosed(place="unknown", name="", samples=[], text=text)
        finding, saved = found
        file = saved_batch.save(job, saved, with_weights=thorough and finding.place != "input")
        where = f"step {step}" + f", rank {rank}" * (job.ranks.size > 1)
        text = f"{where}: {finding.explain(saved['samples'])}" + f"; the batch is saved as {file}" * bool(
            file
        )
        samples = finding.among(saved["samples"])
        return Diagnosed(place=finding.place, name=finding.name, samples=samples, text=text, file=file)

    def review(self, outcome: Outcome, diagnosed: Diagnosed | None) -> None:
        """After the step is logged. Raises `Trouble`."""
        job, health, settings = self._job, self._job.health, self._job.settings.nan
        if outcome.applied:
            health.in_a_row, health.explained = 0, False
            if health.begins_spike(outcome.loss, settings.spike_factor):
                job.reporter.emit(Spike(loss=outcome.loss, typical=health.level))
                if settings.rollback_on_spike:
                    raise Trouble("the loss spiked", fatal=False)
        elif outcome.skipped is not None:
            health.in_a_row += outcome.skipped != "overflow"
            job.reporter.emit(Skipped(cause=outcome.skipped, in_a_row=health.in_a_row))
            if diagnosed is not None:
                job.reporter.emit(diagnosed)
            if settings.detect_anomaly and outcome.skipped in _NON_FINITE:
                raise FloatingPointError(f"the {outcome.skipped} is not finite, and nan.detect_anomaly is on")
            if health.in_a_row >= settings.max_in_a_row:
                cause = (
                    "too large a gradient" if outcome.skipped == "norm" else f"a non-finite {outcome.skipped}"
                )
                raise Trouble(
                    f"{health.in_a_row} steps in a row were skipped, the last for {cause}", fatal=True
                )

    def _may_be_thorough(self) -> bool:
        self._diagnoses, now = self._diagnoses + 1, time.monotonic()
        if self._diagnoses > _THOROUGH_AT_FIRST and now - self._last_thorough < _THOROUGH_EVERY_SECONDS:
            return False
        self._last_thorough = now
        return True

    def _examine(self, window: Window, tries: int) -> tuple[Finding, saved_batch.SavedBatch] | None:
        job, rank = self._job, self._job.ranks.rank
        for index, draw in enumerate(window.draws):
            try:
                with job.ranks.on_its_own(job.forward):
                    finding = None if draw.padding else Examiner(job, index, rank, tries).examine(draw.batch)
            except Exception as error:  # a diagnosis must never end a run
                finding = Finding("unknown", "", f"a batch that could not be run again ({error})")
            if finding is not None:
                saved = {"index": index, "rank": rank, "samples": self._samples(draw)}
                return finding, saved | saved_batch.pack(draw.batch)
        return None

    def _samples(self, draw: Draw) -> list[int]:
        """A batch's indexes into the data set as the user built it. Empty where rows are not samples."""
        feed = self._job.data.train
        if draw.indices is None or (feed.loading.batch_size is None and feed.loading.batch_sampler is None):
            return []
        indices = [int(index) for index in draw.indices if hasattr(index, "__index__")]
        return (
            [int(feed.dataset.indices[index]) for index in indices]
            if isinstance(feed.dataset, Share)
            else indices
        )
