from pathlib import Path

from tests.support.training import see_to_the_end, small_job
from tui_trainer.launch.resolve.replaying import claim_replay

FAULTS = Path(__file__).with_name("faults.py")
EVERY_STEP = {"every_steps": 1, "keep": None}


def fault(name, **arguments):
    return {"_target_": f"{FAULTS}:{name}", **arguments}


def planted(train, model=None, **keys):
    """One epoch in the data's own order, so that sample N is in step N // 4 + 1."""
    data = {"train": train, "batch_size": 4, "shuffle": False}
    return small_job(data=data, model=model or fault("Net"), metrics=[], train={"epochs": 1}) | keys


def scaled(factors, **keys):
    return small_job(step=fault("scaled_step", factors=list(map(list, factors.items()))), metrics=[]) | keys


def fragile(steps, limit, damage="nan", **keys):
    return small_job(callbacks={"fragile": fault("Fragile", steps=steps, limit=limit, damage=damage)}) | keys


def weighted(**weights):
    terms = {"fit": {"_target_": "CrossEntropyLoss"}, "margin": {"_target_": "MultiMarginLoss"}}
    return {"_target_": "WeightedLoss", "terms": terms, "weights": weights}


def replay(run, run_dir="replayed", at=None, code=0):
    return see_to_the_end(claim_replay(run.folder, Path(run_dir)), at, code)
