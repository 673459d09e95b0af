"""What follows from a step that went wrong: counting it, explaining it, and giving up."""

import contextlib
from typing import Any

import torch

from tui_trainer.engine.checkpoints.snapshot import snapshot
from tui_trainer.engine.data.feed import Draw
from tui_trainer.engine.data.fetch import Share
from tui_trainer.engine.diagnosis import Examiner, Finding
from tui_trainer.engine.job import Job
from tui_trainer.engine.stepper import Outcome
from tui_trainer.engine.window import Window
from tui_trainer.errors import Refusal
from tui_trainer.run.events import FORMAT, Diagnosed, Skipped, Spike
from tui_trainer.run.files import replacing

_TRIES = 48  # passes over parts of a batch, to find the samples
_SEARCHES = 10  # a launch; a data set with a NaN in every other batch must not crawl
_SAMPLES_NAMED = 8


class Trouble(Exception):
    """The run should go back to a healthy checkpoint. If it cannot, `fatal` trouble ends it."""

    def __init__(self, reason: str, *, fatal: bool) -> None:
        super().__init__(reason)
        self.fatal = fatal


class Guard:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._searches = 0

    def diagnose(self, window: Window, outcome: Outcome) -> Diagnosed | None:
        """For the first non-finite step of a streak, while that step is still the one under way."""
        job = self._job
        if (
            outcome.skipped not in ("loss", "gradient")
            or job.health.in_a_row
            or not job.settings.nan.diagnose
        ):
            return None
        self._searches += 1
        findings = job.ranks.gather(self._examine(window))
        rank, found = next(((rank, found) for rank, found in enumerate(findings) if found), (0, None))
        step = job.progress.step + 1
        if found is None:
            cause = "did not appear when the batch was run again; the gradients may be too large to add up"
            return Diagnosed(
                place="unknown", name="", samples=[], text=f"step {step}: the non-finite value {cause}"
            )
        finding, samples, saved = found
        file = self._save_batch(step, saved | {"rank": rank})
        text = f"step {step}: a non-finite value first appears in {finding.words}"
        text += f" on rank {rank}" * (job.ranks.size > 1) + _naming(samples, finding.rows)
        text += f"; the batch is saved as {file}" if file else ""
        return Diagnosed(place=finding.place, name=finding.name, samples=samples, text=text, file=file)

    def review(self, outcome: Outcome, diagnosed: Diagnosed | None) -> None:
        """After the step is logged. Raises `Trouble`."""
        job, health, settings = self._job, self._job.health, self._job.settings.nan
        if outcome.applied:
            health.in_a_row = 0
            if health.begins_spike(outcome.loss, settings.spike_factor):
                job.reporter.emit(Spike(loss=outcome.loss, typical=health.level))
                if settings.rollback_on_spike:
                    raise Trouble("the loss spiked", fatal=False)
        elif outcome.skipped is not None:
            health.in_a_row += outcome.skipped != "overflow"
            job.reporter.emit(Skipped(cause=outcome.skipped, in_a_row=health.in_a_row))
            if diagnosed is not None:
                job.reporter.emit(diagnosed)
            if settings.detect_anomaly and outcome.skipped in ("loss", "gradient"):
                raise FloatingPointError(f"the {outcome.skipped} is not finite, and nan.detect_anomaly is on")
            if health.in_a_row >= settings.max_in_a_row:
                cause = (
                    "too large a gradient" if outcome.skipped == "norm" else f"a non-finite {outcome.skipped}"
                )
                raise Trouble(
                    f"{health.in_a_row} steps in a row were skipped, the last for {cause}", fatal=True
                )

    def _examine(self, window: Window) -> tuple[Finding, list[int], dict[str, Any]] | None:
        job = self._job
        tries = _TRIES if self._searches <= _SEARCHES else 0
        for index, draw in enumerate(window.draws):
            try:
                with job.ranks.on_its_own(job.forward):
                    finding = None if draw.padding else Examiner(job, index, tries).examine(draw.batch)
            except Exception as error:  # a diagnosis must never end a run
                finding = Finding("unknown", "", f"a batch that could not be run again ({error})")
            if finding is not None:
                samples = self._samples(draw)
                saved = {"index": index, "samples": samples}
                with contextlib.suppress(Refusal):  # the batch holds objects that a safe file cannot
                    saved["batch"] = snapshot(draw.batch)
                return finding, [samples[row] for row in finding.rows if row < len(samples)], saved
        return None

    def _samples(self, draw: Draw) -> list[Any]:
        """A batch's indexes into the data set as the user built it. Empty where rows are not samples."""
        feed = self._job.data.train
        if draw.indices is None or (feed.loading.batch_size is None and feed.loading.batch_sampler is None):
            return []
        indices = [int(index) for index in draw.indices if hasattr(index, "__index__")]
        return (
            [feed.dataset.indices[index] for index in indices] if isinstance(feed.dataset, Share) else indices
        )

    def _save_batch(self, step: int, saved: dict[str, Any]) -> str | None:
        job, keep = self._job, self._job.settings.nan.keep_batches
        if not keep or not job.ranks.leads or "batch" not in saved:
            return None
        path = job.folder.path / "nan" / f"batch-{step:08d}.pt"
        try:
            path.parent.mkdir(exist_ok=True)
            with replacing(path, durable=False) as file:
                torch.save({"format": FORMAT, "step": step, **saved}, file)
            others = sorted((old for old in path.parent.glob("batch-*.pt") if old != path), reverse=True)
            for old in others[keep - 1 :]:
                old.unlink()
        except (OSError, RuntimeError):
            return None
        return str(path.relative_to(job.folder.path))


def _naming(samples: list[int], rows: list[int]) -> str:
    numbers, noun = (samples, "sample") if samples else (rows, "batch row")
    if not numbers:
        return ""
    more = f" and {len(numbers) - _SAMPLES_NAMED} more" if len(numbers) > _SAMPLES_NAMED else ""
    return f", for {noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_SAMPLES_NAMED]))}{more}"
