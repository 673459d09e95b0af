import csv
import json
import tracemalloc
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from tests.cli.predicted import NAMES, form, points, samples
from tests.support import parts
from tests.support.training import part, small_job, train
from tui_trainer import load

INPUTS, LABELS = points()


def trained(data=None, **keys):
    config = small_job(train={"epochs": 1}, **keys)
    config["data"] |= {"train": part("points")} | (data or {})
    return train(config, run_dir="run")


@torch.no_grad()
def called(inputs=INPUTS, *overrides, **options):
    """In the run's batches, on whose size the last bit may depend."""
    model = load("run", *overrides, **options)
    return torch.cat([model(batch) for batch in inputs.split(4)])


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def a_test_set(name, **arguments):
    return f"data.test={json.dumps(form(name, **arguments))}"


def outputs(rows):
    numbers = [[float(cell) for name, cell in row.items() if name.startswith("output_")] for row in rows]
    return torch.tensor(numbers, dtype=torch.float64)


def column(rows, name):
    return [int(row[name]) for row in rows]


@pytest.fixture
def tensors(command):
    def predict(*words, says=""):
        told = command("predict", "run", "out.pt", *words).stderr
        assert says in told if says else not told
        return torch.load("out.pt", weights_only=True)

    return predict


@pytest.fixture
def table(command):
    def predict(*words):
        command("predict", "run", "out.csv", *words)
        with Path("out.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return predict


def test_it_equals_calling_the_loaded_model_and_changes_nothing(tensors, table):
    run = trained(callbacks={"ema": {"_target_": "EMA", "decay": 0.8}}, evaluation={"max_batches": 1})
    before = {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}
    assert_same(tensors(), {"output": called(), "target": LABELS})
    assert_same(tensors("--weights", "averaged")["output"], called(weights="averaged"))
    assert not torch.equal(called(), called(weights="averaged"))
    rows = table()
    assert list(rows[0]) == ["index", "target", "prediction", "output_0", "output_1", "output_2"]
    assert_same(outputs(rows), called().double())
    assert (column(rows, "index"), column(rows, "target")) == (list(range(10)), LABELS.tolist())
    assert column(rows, "prediction") == called().argmax(1).tolist()
    assert len(table("evaluation.max_batches=2")) == 8
    assert {path: path.stat().st_mtime_ns for path in run.path.rglob("*")} == before


def test_test_comes_before_val_and_the_training_set_is_in_its_order(tensors):
    in_training = {
        "sampler": {"_target_": "Balanced"},
        "drop_last": True,
        "train_collate": form("without_the_first"),
    }
    trained({"test": part("points", count=5, seed=2)} | in_training)
    assert_same(tensors()["output"], called(points(5, 2)[0]))
    assert_same(tensors("--set", "val")["output"], called())
    assert_same(tensors("--set", "train")["output"], called(parts.points().tensors[0]))


def test_samples_need_no_labels(tensors, table):
    trained(model={"_target_": "Linear", "in_features": 4, "out_features": 3}, loss=form("scores_loss"))
    for kind in ("bare", "single", "dict"):
        assert_same(tensors(a_test_set("samples", kind=kind)), {"output": called()})
        assert list(table(a_test_set("samples", kind=kind))[0])[:3] == ["index", "prediction", "output_0"]


def test_text_stays_text(tensors, table):
    trained()
    named = a_test_set("samples", kind="named")
    assert tensors(named)["target"] == [row["target"] for row in table(named)] == NAMES
    assert Path("out.csv").read_text(encoding="utf-8").splitlines()[1].startswith('0,"007",')


def test_a_regression_has_no_prediction(table):
    trained({"train": form("samples", kind="vectors"), "val": None}, loss="MSELoss", metrics=[])
    names = ["index", "target_0", "target_1", "target_2", "output_0", "output_1", "output_2"]
    assert list(table("--set", "train")[0]) == names
    assert "prediction" not in table(a_test_set("Stream"))[0]


def test_a_single_score_stands_for_two_classes(table):
    model, binary = {"_target_": "Linear", "_args_": [4, 1]}, form("samples", kind="binary")
    trained({"train": binary, "val": binary}, model=model, loss="BCEWithLogitsLoss")
    assert column(table(), "prediction") == (called()[:, 0] > 0).tolist()


def test_a_stream_keeps_its_order_with_workers(tensors):
    trained({"val": form("Stream")}, evaluation={"max_batches": 1})
    assert_same(tensors("data.workers=2", says="read to its end"), {"output": called(), "target": LABELS})
    assert_same(tensors("data.workers=2", a_test_set("samples", kind="bare"))["output"], called())
    assert_same(tensors(a_test_set("loader"))["output"], called())


def test_the_index_finds_the_sample_of_a_share_or_a_sampler(table, command):
    sampler = {"_target_": "SubsetSampler", "indices": [7, 2, 5], "shuffle": False}
    trained({"val": 0.3, "test": {"dataset": part("points"), "sampler": sampler}})
    expected = called(parts.points().tensors[0]).double()
    for name, count in (("val", 7), ("train", 15), ("test", 3)):
        rows = table("--set", name)
        assert len(rows) == count
        torch.testing.assert_close(outputs(rows), expected[column(rows, "index")], rtol=0, atol=1e-6)
    assert "index is that in data.train" in command("predict", "run", "out.csv", "--set", "val").stdout
    rows = table(f"data.collate={json.dumps(form('without_the_first'))}")
    assert [row["index"] for row in rows] == ["", ""]


def test_half_precision(tensors, table):
    trained(precision="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        expected = called()
    assert_same(tensors()["output"], expected)
    assert_same(outputs(table()), expected.double())
    assert_same(tensors("precision=fp32")["output"], called())


def test_outputs_of_several_parts(tensors, table, command):
    trained(model=form("Several", kind="tuple"), loss=form("scores_loss"), metrics=[])
    with torch.no_grad():
        scores = torch.cat([load("run")(batch)[0] for batch in INPUTS.split(4)])
    assert_same(tensors()["output"], (scores, -scores, scores + 1, scores * 2))
    assert_same(outputs(table()), torch.cat([scores, -scores, scores + 1, scores * 2], 1).double())
    assert_same(
        tensors("model.kind=dict")["output"], {"scores": scores, "more": {"size": INPUTS.norm(dim=1)}}
    )
    assert_same(tensors("model.kind=loss")["output"], scores)
    assert_same(tensors("model.kind=state", says="output[1] [1, 4, 2]")["output"], scores)
    assert "gives output [3, 4]" in command("predict", "run", "x.pt", "model.kind=columns", code=2).stderr
    later = command("predict", "run", "x.pt", "model.kind=columns", "data.batch_size=3", code=2)
    assert "but not of a later one" in later.stderr


def test_sequences_whose_length_differs_by_batch(tensors, command):
    trained(model=part("net"))
    sequences, model = a_test_set("samples", kind="sequences"), load("run")
    written = tensors(sequences)
    torch.testing.assert_close(written["output"], [model(inputs) for inputs, _ in samples("sequences")])
    assert_same(written["target"], [labels for _, labels in samples("sequences")])
    assert "of sample 4 has 2 values" in command("predict", "run", "x.csv", sequences, code=2).stderr
    assert sorted(path.name for path in Path().iterdir()) == ["out.pt", "run"]


@pytest.mark.parametrize("shows", [True, False])
def test_a_detector(tensors, command, shows):
    boxes = form("samples", kind="boxes")
    data = {"train": boxes, "val": None, "test": boxes, "collate": form("zipped")}
    trained(data, model=form("Detector"), step=form("detect", shows=shows), loss=None, metrics=[])
    images, targets = zip(*samples("boxes"), strict=True)
    for words in ([], ["data.batch_size=1"], ["data.batch_size=2"], ["--set", "train"]):
        written = tensors(*words, says="" if shows else "returns no `output`")
        assert_same(written, {"output": load("run")(images), "target": list(targets)})
    assert "is a dict, which a CSV cannot hold" in command("predict", "run", "x.csv", code=2).stderr


def test_a_steps_output_counts_if_it_gives_one(tensors, command):
    trained(step=form("doubled"), metrics=[])
    assert_same(tensors(), {"output": called(2 * INPUTS), "target": LABELS})
    assert_same(tensors("~step")["output"], called())
    assert_same(tensors("step.shows=false", says="returns no `output`")["output"], called())
    assert_same(tensors(a_test_set("samples", kind="single"), says="without labels"), {"output": called()})
    fault = command("predict", "run", "x.pt", a_test_set("samples", kind="named"), code=1)
    assert "in doubled" in fault.stderr


@pytest.mark.parametrize("file", ["out.csv", "out.pt"])
def test_a_failure_leaves_the_file_that_was_there(command, file):
    trained()
    Path(file).write_text("before")
    assert (
        "sample 9 is unreadable"
        in command("predict", "run", file, a_test_set("Stream", broken=9), code=1).stderr
    )
    assert sorted(path.name for path in Path().iterdir()) == [file, "run"]
    assert Path(file).read_text() == "before"


def test_a_tables_memory_does_not_grow_with_the_set(command):
    trained()

    def peak(count):
        tracemalloc.start()
        try:
            command("predict", "run", "out.csv", a_test_set("Stream", count=count), "data.batch_size=20")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(20)
    assert peak(5000) < peak(100) + 100_000


def test_what_it_refuses(command):
    trained({"val": {"near": part("points"), "far": part("points")}})
    Path("folder.csv").mkdir()
    for words, message in [
        (["out.txt"], "must end in .csv or .pt"),
        (["nowhere/out.csv"], "cannot write nowhere/out.csv"),
        (["folder.csv"], "it is a folder"),
        (["run/model.pt"], "one of a run's own files"),
        (["out.csv"], "name one of val/near, val/far"),
        (["out.csv", "~data.val"], "neither data.test nor data.val"),
        (["out.csv", "--set", "tset"], "has no set tset"),
        (["out.csv", "val"], "name a set with --set"),
        (["out.csv", "--weights", "averaged"], "keeps no averaged weights"),
        (["out.csv", a_test_set("Stream", count=0)], "data.test: the data set is empty"),
    ]:
        assert message in command("predict", "run", *words, code=2).stderr
    assert sorted(path.name for path in Path().iterdir()) == ["folder.csv", "run"]


@pytest.fixture
def worst(command):
    return lambda *words: json.loads(command("eval", *words, "--json").stdout)["worst"]


def assert_highest(found, losses, among, most):
    expected = sorted(among, key=lambda index: -losses[index])[:most]
    assert [one["index"] for one in found["samples"]] == expected
    assert [one["loss"] for one in found["samples"]] == pytest.approx(losses[expected].tolist(), rel=1e-5)


@pytest.mark.parametrize("step", [None, form("doubled")], ids=["default", "own"])
def test_the_worst_samples_are_those_of_a_calculation_by_hand(worst, command, step):
    trained({"test": form("Stream")}, step=step)
    scores = called(INPUTS * (2 if step else 1))
    losses = functional.cross_entropy(scores, LABELS, reduction="none")
    losses += 0.1 * scores.square().mean(1) if step else 0
    found = worst("run", "--worst", 3)
    for name in ("val", "test"):
        assert found[name]["dataset"] == f"data.{name}"
        assert_highest(found[name], losses, range(10), 3)
    assert_highest(worst("run", "--worst", 99, "evaluation.max_batches=2")["val"], losses, range(8), 99)
    lines = command("eval", "run", "--set", "val", "--worst", 1).stdout.splitlines()
    assert lines[-2:] == [
        "the highest losses of val, by index in data.val",
        f"  {losses.argmax()}  {losses.max():#.4g}",
    ]


def test_the_worst_of_a_fold_or_a_sampler_are_named_by_their_place_in_the_data_set(worst):
    sampler = {"_target_": "WithReplacement", "samples": 200}
    trained({"val": None, "test": {"dataset": part("points"), "sampler": sampler}}, folds=2)
    inputs, labels = parts.points().tensors
    losses = functional.cross_entropy(load("run/fold-2")(inputs), labels, reduction="none").detach()
    found = worst("run/fold-2", "--worst", 22, *["--set", "train", "--set", "val", "--set", "test"])
    held = [one["index"] for one in found["val"]["samples"]]
    assert (len(held), found["val"]["dataset"]) == (11, "data.train")
    assert_highest(found["val"], losses, held, 22)
    assert_highest(found["train"], losses, set(range(22)) - set(held), 22)
    assert_highest(found["test"], losses, range(22), 22)


def test_a_nan_is_the_worst_of_all(worst, command):
    trained(step=form("spoiled"), metrics=[])
    assert worst("run", "--worst", 2)["val"]["samples"][0] == {"index": 6, "loss": "nan"}
    assert "at least 1" in command("eval", "run", "--worst", 0, code=2).stderr
    assert "is a DataLoader" in command("eval", "run", "--worst", 1, a_test_set("loader"), code=2).stderr
