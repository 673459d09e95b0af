"""Files from the real writers, against TensorBoard's own reader."""

import math
from pathlib import Path

import numpy as np
import pytest
import tensorboardX
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

from tests.support.event_files import write_scalars
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.names import in_our_words
from tui_trainer.run.read.sources import runs_at, tensorboard_reader
from tui_trainer.run.read.tensorboard.folders import find_folders
from tui_trainer.run.tfrecord import RecordReader, framed

KERAS = Path(__file__).with_name("keras")  # written by Keras 3.16's callback, on TensorFlow 2.22
LOGS = Path("logs")


def reader_of(path=LOGS):
    return tensorboard_reader(RunFolder(path.absolute()))


def ours(reader):
    """Values as text, so that a NaN equals itself."""
    curves = {}
    for step, name, value in reader.points():
        curves.setdefault(name, []).append((step, repr(value)))
    return curves


def theirs(path=LOGS, name=lambda run, tag: tag):
    runs = EventMultiplexer(tensor_size_guidance={"scalars": 0}).AddRunsFromDirectory(str(path)).Reload()
    curves = {}
    for run, tags in runs.PluginRunToTagToContent("scalars").items():
        for tag in tags:
            values = {
                one.step: float(make_ndarray(one.tensor_proto).item()) for one in runs.Tensors(run, tag)
            }
            curves[name(run, tag)] = [(step, repr(values[step])) for step in sorted(values)]
    return curves


def steps_of(reader, name="loss"):
    return [step for step, _ in ours(reader).get(name, [])]


@pytest.mark.parametrize("kind", [SummaryWriter, tensorboardX.SummaryWriter])
def test_a_writers_scalars_equal_tensorboards_reading(kind):
    with kind(str(LOGS)) as writer:
        for step in (0, 1, 7, 7, 500, 30, 2**40):
            writer.add_scalar("Loss/train", np.random.default_rng().random(), step)
            writer.add_scalars("a/b", {"x": step / 3, "y": -step}, step)
            writer.add_histogram("weights", np.arange(9), step)
            writer.add_text("note", "words", step)
        for step, value in enumerate((math.nan, math.inf, -math.inf, 0)):
            writer.add_scalar("odd", value, step)
    expected = theirs(name=lambda run, tag: tag if run == "." else f"{tag}/{run[-1]}")
    assert expected.keys() == {"Loss/train", "a/b/x", "a/b/y", "odd"}
    assert ours(reader_of()) == expected
    assert find_folders(LOGS) == [RunFolder(LOGS.absolute())]


def test_tensorflows_files_equal_tensorboards_reading():
    expected = theirs(KERAS, lambda run, tag: f"{run}/{tag}")
    assert {"train/batch_loss", "validation/epoch_accuracy"} < expected.keys()
    assert ours(reader_of(KERAS)) == expected
    assert find_folders(KERAS) == [RunFolder(KERAS)]
    assert find_folders(KERAS / "train") == [RunFolder(KERAS / "train")]


def test_tensors_of_any_type_equal_tensorboards_reading():
    with SummaryWriter(LOGS) as writer:
        writer.add_scalar("single", 0.1, 3, new_style=True)
        writer.add_scalar("double", 0.1, 3, new_style=True, double_precision=True)
        for step, kind in enumerate((np.float16, np.int64, np.float32)):
            event = Event()
            value = event.summary.value.add(tag="described once", tensor=make_tensor_proto(kind(2.5)))
            if step == 0:
                value.metadata.plugin_data.plugin_name = "scalars"
            writer.file_writer.add_event(event, step)
    assert len(theirs()["described once"]) == 3
    assert ours(reader_of()) == theirs()


def test_after_a_restart_the_later_value_wins():
    write_scalars(LOGS, {"loss": dict.fromkeys(range(0, 50, 10), 1)})
    write_scalars(LOGS, {"loss": {20: 2, 25: 2}})
    expected = [(0, "1.0"), (10, "1.0"), (20, "2.0"), (25, "2.0"), (30, "1.0"), (40, "1.0")]
    assert ours(reader_of()) == theirs() == {"loss": expected}


def test_a_purge_drops_the_steps_from_there_on():
    write_scalars(LOGS, {"loss": dict.fromkeys(range(5), 1), "late": {4: 1}}, purge_step=0)
    write_scalars(LOGS, {"loss": {2: 2}}, purge_step=2)
    assert theirs() == {"loss": [(0, "1.0"), (1, "1.0"), (2, "2.0")], "late": []}
    assert ours(reader_of()) == {"loss": theirs()["loss"]}


def test_a_file_may_arrive_a_byte_at_a_time():
    file = write_scalars(LOGS, {"loss": {1: 1, 2: 2, 3: 3}})
    whole, reader, seen = file.read_bytes(), reader_of(), []
    for size in range(len(whole) + 1):
        file.write_bytes(whole[:size])
        seen.append(len(steps_of(reader)))
    assert seen == sorted(seen) and seen[-2:] == [2, 3]
    assert reader.status().alerts == {}


def test_damage_to_a_record_costs_only_that_record():
    file = write_scalars(LOGS, {"loss": {1: 1, 2: 2, 3: 3}})
    whole, second = file.read_bytes(), framed(RecordReader(file).read(4096)[-2])
    start = whole.index(second)
    for place in (
        *range(start, start + 8),
        *range(start + 12, start + len(second)),
    ):  # between: a spare checksum
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        assert steps_of(reader := reader_of()) == [1, 3]
        assert "is damaged" in reader.status().alerts[str(file.absolute())]


def test_it_reads_on_behind_long_records_and_long_damage():
    file = write_scalars(LOGS, {"loss": {1: 1}})
    rest = write_scalars("other", {"loss": {2: 2}}).read_bytes()
    graph = framed(Event(wall_time=1, graph_def=bytes(3 << 20)).SerializeToString())
    file.write_bytes(file.read_bytes() + graph + bytes(3 << 20) + rest + framed(b"\xff no event"))
    assert steps_of(reader_of()) == [1, 2]


def test_nested_runs_are_apart_and_a_folder_of_them_means_the_newest():
    for path in ("logs/a", "logs/a/again", "logs/b/c", "logs/test"):
        write_scalars(path, {"loss": {1: 1}, path: {1: 1}})
    assert list(map(str, find_folders(LOGS))) == ["logs/a", "logs/a/again", "logs/b/c", "logs/test"]
    assert list(map(str, runs_at(LOGS / "a"))) == ["logs/a"]
    assert ours(reader_of(LOGS / "a")).keys() == {"loss", "logs/a"}
    assert str(runs_at(LOGS)[0]) == "logs/test"


@pytest.mark.parametrize(
    ("meaning", "tags"),
    [
        ("train/loss", ["train/loss", "Loss/train", "loss", "train_loss_step", "train/epoch_loss"]),
        ("val/loss", ["val_loss", "eval/loss", "validation/evaluation_loss_vs_iterations"]),
        ("val/accuracy", ["val_acc", "Accuracy/valid"]),
        ("lr", ["lr", "train/learning_rate", "lr-Adam", "charts/LearningRate"]),
        ("losses/value_fn", ["losses/value_fn"]),
        ("epoch", ["epoch"]),
    ],
)
def test_other_spellings(meaning, tags):
    assert {in_our_words(tag) for tag in tags} == {meaning}
