"""`check --batch`: runs a saved bad batch again, to see whether a fix has cured it."""

from collections.abc import Sequence
from pathlib import Path

from tui_trainer.cli.arguments import split_words
from tui_trainer.cli.output import complain, show
from tui_trainer.config import load_config
from tui_trainer.engine.build import Job
from tui_trainer.engine.forward import Pass
from tui_trainer.engine.health import saved_batch
from tui_trainer.engine.health.diagnosis import Diagnoser
from tui_trainer.errors import Refusal
from tui_trainer.launch.scratch import scratch_job, trial
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import FAILED


def rerun_command(file: Path, words: Sequence[str]) -> int:
    """Without a config file it takes that of the batch's run. Fails if the batch still does."""
    sources, overrides = split_words(words)
    file = file.expanduser()
    saved = saved_batch.read(file)
    run = RunFolder(file.resolve().parent.parent)
    if not sources and not run.holds_run():
        raise Refusal(f"{file} is not in a run folder, so give the config too")
    config = load_config(sources or [run.config], overrides)
    copies = None if sources else run.source
    with trial(config, complain) as transcript, scratch_job(config, transcript, source_copies=copies) as job:
        show(f"{file}: the batch of step {saved['step']}, with {_load_weights(job, saved)}")
        job.env.seeder.seed = saved["seed"]
        job.progress.load_state_dict(saved["position"])
        job.learner.groups.freeze_for(job.progress.epoch + 1)
        batch = saved_batch.unpack(saved, job.data.train)
        place = Pass(saved["index"], saved.get("piece", 0), saved["rank"], saved.get("turn"))
        if job.settings.turns and place.turn is None:
            raise config.error("turns", "the batch is of a run that had none")
        finding = Diagnoser(job.task, job.step, place).examine(batch)
    if finding is None:
        show("the loss and all gradients are finite")
        return 0
    complain(f"error: {finding.explain(saved['samples'])}")
    return FAILED


def _load_weights(job: Job, saved: saved_batch.SavedBatch) -> str:
    if "model" not in saved:
        return "new weights, as the file has none"
    try:
        job.state.load(saved, only=job.task.stateful())
    except Refusal:  # a fix may well add a layer
        return "those of that step's weights that still fit the model"
    return "the weights of that step"
