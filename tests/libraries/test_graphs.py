"""Batches of the real torch_geometric."""

import copy
import importlib
from pathlib import Path

import pytest
from torch.nn.functional import cross_entropy

from tests.callbacks.tools import assert_resumes_exactly, near, ours
from tests.engine.plain import assert_same_weights, plain_job, sgd
from tests.launch.distributed.conftest import two  # noqa: F401
from tests.launch.distributed.support import assert_alike
from tests.support.training import small_job, train
from tui_trainer.nested import map_tensors, named_tensors

pytestmark = pytest.mark.slow

COLLATE = "torch_geometric.data.Batch.from_data_list"


@pytest.fixture
def pyg():
    return pytest.importorskip("torch_geometric")


@pytest.fixture
def graphs(pyg):
    return importlib.import_module("tests.libraries.graphs")


def part(name, **arguments):
    return {"_target_": f"{Path(__file__).with_name('graphs.py')}:{name}", **arguments}


@pytest.mark.parametrize("source", ["collate", "workers", "loader"])
@pytest.mark.parametrize("kind", ["TakesTensors", "TakesTheBatch", "nodes"])
def test_accumulated_batches_equal_one_batch_of_all_graphs(pyg, graphs, kind, source):
    samples = graphs.rings(node_labels=kind == "nodes")
    model = pyg.nn.GCN(4, 8, 2, 3) if kind == "nodes" else getattr(graphs, kind)()
    dataset = pyg.loader.DataLoader(samples, 4) if source == "loader" else samples
    data = {"train": dataset, "val": dataset, "collate": COLLATE, "workers": int(source == "workers")}
    keys = {"metrics": ["accuracy"], "precision": "fp64", "train": {"epochs": 1, "accumulate": 3}}
    run = train(plain_job(model=copy.deepcopy(model), data=data, **keys)[0])

    whole = pyg.data.Batch.from_data_list(samples)
    whole.x = whole.x.double()
    model.double()

    def scores():
        return (
            model(whole) if kind == "TakesTheBatch" else model(whole.x, whole.edge_index, batch=whole.batch)
        )

    cross_entropy(scores(), whole.y).backward()
    sgd(model).step()
    assert_same_weights(run, model, 1e-12)
    assert run.values("val/loss")[1] == near(cross_entropy(scores(), whole.y).item())
    assert run.values("val/accuracy")[1] == near((scores().argmax(1) == whole.y).double().mean().item())
    assert "WARNING" not in run.log


@pytest.mark.parametrize("name", ["rings", "mixed"])
def test_a_step_functions_mean_is_weighted_by_graphs(graphs, name):
    def step(model, batch, context):
        return batch.y.float().mean() + 0 * model[0].bias.sum()

    samples = getattr(graphs, name)()
    run = train(plain_job(data={"train": samples, "val": samples, "collate": COLLATE}, step=step)[0])
    assert run.values("val/loss")[3] == near(sum(index % 3 for index in range(11)) / 11)


@pytest.mark.parametrize("name", ["rings", "mixed"])
def test_each_tensor_gets_to_the_device_and_the_data_sets_own_stay(pyg, graphs, name):
    batch = pyg.data.Batch.from_data_list(getattr(graphs, name)())
    moved = map_tensors(batch, lambda tensor: tensor.to("meta"))
    devices = [{tensor.device.type for _, tensor in named_tensors(one)} for one in (batch, moved)]
    assert (devices, moved.num_graphs) == ([{"cpu"}, {"meta"}], 11)


def test_with_a_teacher_it_resumes_exactly_and_two_ranks_equal_one(graphs, two):  # noqa: F811
    def job(batch_size):
        data = {"train": part("rings"), "val": part("rings", count=7), "collate": COLLATE}
        return small_job(
            data=data | {"batch_size": batch_size},
            model=part("TakesTensors"),
            loss=ours("Distillation", teacher=part("TakesTensors")),
            optimizer=ours("SGD", lr=0.1),
        )

    assert_alike(assert_resumes_exactly(job(4), stops=[4]), two.train(job(2), run_dir="two"))
