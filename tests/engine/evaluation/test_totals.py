"""Metrics and their totals on their own, without a run."""

import pytest
import torch

from tui_trainer import BatchResult
from tui_trainer.builtin.class_metrics import F1, Accuracy
from tui_trainer.engine.evaluation.metrics import Metrics, StatefulTally
from tui_trainer.engine.evaluation.totals import Pending, combined
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.nested import read_numbers

SCORES = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(10) % 3


def first_score(output, target):
    return output[:, 0].mean()


class Largest:
    higher_is_better = True

    def reset(self):
        self.value = -torch.inf

    def update(self, output, target):
        self.value = max(self.value, output.max())

    def compute(self):
        return self.value


def metrics_of(*built):
    return Metrics(built, specs=built)


def results(*cuts):
    for scores, labels in zip(SCORES.tensor_split(cuts), LABELS.tensor_split(cuts), strict=True):
        yield BatchResult(scores.mean(), torch.tensor(len(labels)), len(labels), scores, labels, {"one": 1.0})


@pytest.mark.parametrize("cuts", [(), (1,), (3, 4, 9)])
def test_totals_are_those_of_the_whole_set_however_it_is_cut(cuts):
    metrics, parts = metrics_of(Accuracy(), first_score).evaluation, []
    for result in results(*cuts):
        pending = Pending(metrics)
        pending.add(result)
        parts.append(pending.totals(iter(read_numbers(pending.tensors))))
    expected = {
        "val/loss": SCORES.mean().item(),
        "val/one": 1,
        "val/accuracy": (SCORES.argmax(1) == LABELS).sum().item() / 10,
        "val/first_score": SCORES[:, 0].mean().item(),
    }
    assert combined(parts, metrics).values("val", metrics) == pytest.approx(expected, abs=1e-6)


def test_a_long_pass_keeps_few_tensors_and_loses_no_figure():
    metrics = metrics_of(Accuracy(), F1("micro"), first_score).evaluation
    pending = Pending(metrics)
    for _ in range(100):
        for result in results(3, 4, 9):
            pending.add(result)
    assert len(pending.tensors) < 300
    values = pending.totals(iter(read_numbers(pending.tensors))).values("val", metrics)
    assert values["val/f1"] == values["val/accuracy"] == (SCORES.argmax(1) == LABELS).sum().item() / 10
    assert values["val/first_score"] == pytest.approx(SCORES[:, 0].mean().item(), abs=1e-6)


def test_objects_are_named_in_order_and_see_the_whole_set():
    metrics = metrics_of(Largest(), first_score, Largest())
    assert metrics.names == ["largest", "first_score", "largest_2"]
    assert [metrics.mode_of(f"val/{name}") for name in metrics.names] == ["max", None, "max"]
    tally = StatefulTally(metrics.stateful, Ranks(), torch.device("cpu"))
    for result in results(4):
        tally.add(result)
    assert tally.values() == dict.fromkeys(["largest", "largest_2"], SCORES.max().item())
