"""The order of the report. Each part is printed once it is known, since the next may fail."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tui_trainer.cli.arguments import split_words
from tui_trainer.cli.check import describing, speed
from tui_trainer.cli.check.rehearsal import Rehearsal
from tui_trainer.cli.check.samples import write_samples
from tui_trainer.cli.output import complain, show
from tui_trainer.cli.trial import trial, warner
from tui_trainer.config import Config, load_config
from tui_trainer.engine.build import built_job
from tui_trainer.engine.preflight import check_job
from tui_trainer.errors import Refusal
from tui_trainer.launch.scratch import scratch_site
from tui_trainer.launch.sinks import make_sinks, require_extras

# Each of these would make the few steps take long, end them early, or write where nothing stays.
_WHILE_CHECKING = {
    "quit_after_minutes": None,
    "evaluation.at_start": False,
    "checkpoint.every_steps": None,
    "checkpoint.every_epochs": None,
    "checkpoint.every_minutes": None,
    "nan.keep_batches": 0,
    "nan.rollbacks": 0,
}


def check_command(
    words: Sequence[str],
    *,
    steps: int | None = None,
    samples: Path | None = None,
    sample_rate: int | None = None,
) -> int:
    sources, overrides = split_words(words)
    if not sources:
        raise Refusal("give a config file to check")
    if steps is not None and steps < 2:
        raise Refusal("--steps must be at least 2: one before the stop, and one after it")
    if sample_rate is not None and not 0 < sample_rate < 1 << 30:
        raise Refusal("--sample-rate must be a rate in Hz, such as 16000")
    config = load_config(sources, overrides)
    return trial(config, lambda: _check(config, steps, samples, sample_rate))


def _check(config: Config, steps: int | None, samples: Path | None, sample_rate: int | None) -> int:
    def section(title: str, lines: Iterable[str]) -> None:
        show(config.redact("\n".join([title, *(f"  {line}" for line in lines), ""])))

    section("Config, without the keys that have their defaults", describing.config_lines(config))
    require_extras(config)
    with scratch_site(config.with_values(_WHILE_CHECKING)) as site:
        rehearsal = Rehearsal(site, warner(config), steps)
        with built_job(rehearsal.site, fresh=True) as job:
            make_sinks(site.config, rehearsal.site.builder, site.folder)  # without events they write nothing
            section("Data", describing.data_lines(job))
            batch = job.data.train.first_batch()
            section("First batch", describing.batch_lines(batch))
            if samples is not None:
                rate = sample_rate or getattr(job.data.whole, "sample_rate", None)
                section("Samples", write_samples(batch, samples.expanduser(), rate))
            section("Model", describing.model_lines(job, batch))
            check_job(job)
            ending = rehearsal.train(job)
            section("Training", describing.training_lines(rehearsal.steps))
            if ending.state in ("diverged", "failed"):
                complain(f"error: {ending.state} at step {job.progress.step}: {config.redact(ending.reason)}")
                return ending.exit_code
            scored = speed.evaluate_briefly(job)
            title = f"Evaluation, on up to {speed.EVALUATED_BATCHES} batches a set"
            section(title, describing.evaluation_lines(job, scored.values))
            section("Speed", speed.speed_lines(job, rehearsal.step_seconds(), scored.whole_seconds))
        del job  # before the second is built
        section("Stop and resume", rehearsal.resume())
    show("Nothing was kept." if samples is None else f"Nothing was kept but the samples in {samples}.")
    return 0
