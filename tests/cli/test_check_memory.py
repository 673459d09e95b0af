import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.cli.wide import ROWS, WIDTH
from tests.support.training import small_job, write_config
from tui_trainer.cli.check import footprint, memory, speed
from tui_trainer.config import load_config
from tui_trainer.launch.scratch import scratch_job
from tui_trainer.run import linux
from tui_trainer.run.text import size

MATRIX, RESULT = 4 * WIDTH * WIDTH, 4 * ROWS * WIDTH
WEIGHTS = 10 * MATRIX
ADAM = 2 * WEIGHTS + 10 * 4  # two averages, and a count of steps for each parameter
UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


def wide(name, **arguments):
    return {"_target_": f"{Path(__file__).with_name('wide.py')}:{name}", **arguments}


def deep_job(batch_size=ROWS, **model):
    data = {
        "train": wide("rows", count=batch_size + 1),
        "val": wide("rows", count=2),
        "batch_size": batch_size,
    }
    return small_job(data=data, model=wide("Deep", **model), metrics=[])


def measured(config, *overrides):
    with scratch_job(load_config([config], overrides)) as job:
        job.step(lambda: footprint.drawn_window(job))
        return footprint.measure(job)


@pytest.fixture
def check(command, monkeypatch):
    """The memory section's lines, in a process whose own size is of no account."""
    monkeypatch.setattr(speed, "_MOST_REPEATS", 1)
    monkeypatch.setattr(memory, "own_peak", lambda: 0)

    def run(config, *overrides, limit=10**9, code=0):
        monkeypatch.setattr(footprint, "host_room", lambda: footprint.Room(limit, 0))
        report = command("check", write_config(config), "--steps", 2, *overrides, code=code).stdout
        return re.sub(" +", " ", report[report.index("\nMemory") :].split("\nSpeed")[0])

    return run


def figure(report, before):
    number, unit = re.search(rf"{before} ([\d.]+) (\w+)", report).groups()
    return float(number) * UNITS[unit]


def test_the_figures_are_those_worked_out_by_hand():
    found = measured(deep_job())
    assert (found.weights, found.gradients, found.optimizer) == (WEIGHTS, WEIGHTS, ADAM)
    # Three results a layer, and at the start of the backward pass a gradient that comes and one that goes.
    assert found.activations == pytest.approx((3 * 10 + 2) * RESULT, rel=0.01)
    assert found.step == pytest.approx(found.activations, rel=0.01)  # the gradients come as these go
    # Each layer's output, and the last layer's results once more.
    again = measured(deep_job(), "memory.recompute.types=Layer")
    assert again.activations == pytest.approx((10 + 3 + 2) * RESULT, rel=0.02)


def test_tied_and_frozen_weights_and_a_callbacks_copy():
    found = measured(deep_job(4, tied=True, frozen=1000), "optimizer={_target_: SGD, lr: 0.1}")
    assert (found.weights, found.frozen, found.gradients) == (9 * MATRIX + 4000, 4000, 9 * MATRIX)
    assert (found.optimizer, found.callbacks) == (0, 0)
    assert found.activations < 3 * MATRIX < found.gradients <= found.step
    assert measured(deep_job(4), "callbacks.ema=EMA").callbacks == WEIGHTS


def test_turns_add_their_optimizers_and_pieces_divide_the_activations():
    sgd = {"_target_": "SGD", "lr": 0.1, "momentum": 0.9}
    turns = {
        "early": {"match": "layers.[0-3].*", "step": wide("turn"), "optimizer": sgd},
        "late": {"match": "layers.[4-9].*", "step": wide("turn")},
    }
    found = measured(deep_job(4) | {"turns": turns})
    assert (found.weights, found.gradients) == (WEIGHTS, WEIGHTS)
    assert found.optimizer == 4 * MATRIX + 6 * (2 * MATRIX + 4)
    assert measured(deep_job(), "memory.split=2").activations == pytest.approx(16 * RESULT, rel=0.02)


def test_a_job_that_fits_is_told_what_would_help(check):
    report = check(deep_job(frozen=10**6))
    weights = WEIGHTS + 4 * 10**6
    for line in (f"weights {size(weights)} 4 MB of them frozen", f"optimizer {size(ADAM)}", "it fits"):
        assert f" {line}\n" in report
    assert figure(report, "about") == pytest.approx(2 * (weights + ADAM) + 32 * RESULT, rel=0.01)
    keys = ["memory.recompute.types=Layer", "memory.split=2", "checkpoint.trainable_only=true"]
    assert re.findall(r"\S+=\S+", report) == keys


def test_on_the_cpu_the_total_is_no_less_than_the_process_was_seen_to_take(check, monkeypatch):
    monkeypatch.setattr(memory, "own_peak", iter([0, 50 * 10**6]).__next__)
    assert "about 50 MB of 40 MB available\n DOES NOT FIT" in check(deep_job(4), limit=40 * 10**6)


def test_keys_that_are_set_or_would_not_help_are_not_named(check):
    report = check(deep_job(4, frozen=10**6), "checkpoint.trainable_only=true")
    assert "=" not in report and f"saving {size(WEIGHTS + ADAM)}" in report


def test_ranks_add_up_on_the_cpu_and_shards_take_less(check):
    alone, saving = measured(deep_job(4)), WEIGHTS + ADAM
    replicas = 8 * (WEIGHTS + ADAM + alone.step + WEIGHTS) + saving
    report = check(deep_job(4), "devices=8", limit=replicas - 1000)
    assert f"for 8 ranks: about {size(replicas)} of" in report
    assert "DOES NOT FIT" in report and "distributed.shard=true " in report

    shards = 2 * WEIGHTS + ADAM + 8 * (2 * 2 * MATRIX + alone.activations) + saving
    report = check(deep_job(4), "devices=8", "distributed.shard.types=Layer", limit=replicas - 1000)
    assert f"for 8 ranks: about {size(shards)} of" in report
    assert "it fits" in report and "distributed.shard" not in report
    assert f"their whole models take {size(8 * WEIGHTS)} of the host" in report


@pytest.mark.parametrize("key", ["callbacks.ema=EMA", "memory.split=auto"])
def test_what_a_sharded_run_would_refuse_is_refused(command, key):
    words = ("check", write_config(deep_job(4)), "devices=2", "distributed.shard=true", key)
    assert "cannot work with distributed.shard" in command(*words, code=2).stderr


def test_what_cannot_fit_is_told_before_a_step_could_get_the_process_killed(check):
    report = check(deep_job(4), limit=WEIGHTS).split("\nData")[0]
    assert "before the first step" in report and "DOES NOT FIT" in report
    assert f"at least {size(3 * WEIGHTS)} of {size(WEIGHTS)}" in report


@pytest.mark.parametrize("when", ["building", "training", "evaluation"])
def test_a_check_that_runs_out_of_memory_shows_what_it_knows(check, when):
    report = check(deep_job(4, runs_out=when), code=1)
    assert "DOES NOT FIT: memory ran out" in report and "it fits" not in report
    if when != "building":
        assert f"weights {size(WEIGHTS)}" in report and "activations - not measured" in report
        assert f"optimizer {size(ADAM if when == 'evaluation' else None)}" in report
        assert "memory.recompute.types=Layer" in report and "memory.split=2" in report


def test_the_room_is_a_control_groups_less_what_others_take(tmp_path, monkeypatch):
    files = {
        "own": "0::/\n",
        "memory.max": "1000",
        "memory.current": "700",
        "memory.stat": "inactive_file 250",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(linux, "_OWN_GROUP", tmp_path / "own")
    monkeypatch.setattr(linux, "_GROUPS", tmp_path)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=400))
    assert footprint.host_room() == footprint.Room(limit=950, used=400)


def test_a_gpus_room_is_what_is_free_and_what_torch_has_reserved(monkeypatch):
    for name, value in {"mem_get_info": (500, 1000), "memory_reserved": 300, "memory_allocated": 200}.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert footprint.device_room(torch.device("cuda", 0)) == footprint.Room(limit=800, used=200)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="`make test-slow` installs it")
@pytest.mark.parametrize(
    ("kind", "block"),
    [
        ("GPT2LMHeadModel", "GPT2Block"),
        ("T5Model", "T5Block"),
        ("BertModel", "BertLayer"),
        ("SwinModel", "SwinLayer"),
    ],
)
def test_the_layers_to_recompute_are_a_real_models_blocks(kind, block):
    import transformers

    model = getattr(transformers, kind)
    with torch.device("meta"):
        assert type(memory._blocks(model(model.config_class()))[0]).__name__ == block
