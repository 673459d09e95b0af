import math
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from tui_trainer.builtin.class_metrics import (
    F1,
    Accuracy,
    BinaryAccuracy,
    ConfusionMatrix,
    PixelAccuracy,
    Precision,
    Recall,
    TopK,
)
from tui_trainer.builtin.metrics import MAE, MSE, PSNR, LossStats, Perplexity

random = torch.Generator().manual_seed(0)
SCORES = torch.randn(60, 6, generator=random)
SCORES[:, 4:] -= 100  # class 4 is never predicted, and class 5 does not occur at all
LABELS = torch.randint(5, [60], generator=random)
PREDICTED = SCORES.argmax(1)
SCORERS = [(Precision, sk.precision_score), (Recall, sk.recall_score), (F1, sk.f1_score)]


def totals(metric, batches):
    tallies = [
        [float(number) for part in metric.tally(batch) for number in torch.as_tensor(part).flatten()]
        for batch in batches
    ]
    return reduce(getattr(metric, "merge", lambda a, b: np.add(a, b).tolist()), tallies)


def uneven(output, target):
    parts = zip(output.tensor_split([1, 4]), target.tensor_split([1, 4]), strict=True)
    return [SimpleNamespace(output=output, target=target) for output, target in parts]


def score(metric, output=SCORES, target=LABELS):
    return metric.value(totals(metric, uneven(output, target)))


def of_losses(metric, losses, counts):
    batches = [SimpleNamespace(loss=torch.tensor(x), count=n) for x, n in zip(losses, counts, strict=True)]
    return metric.value(totals(metric, batches))


@pytest.mark.parametrize(
    ("output", "target"),
    [
        (SCORES, LABELS),
        (SCORES, LABELS.int()[:, None]),
        (SCORES, torch.eye(6)[LABELS] * 0.9 + 0.01),
        (SCORES.reshape(12, 5, 6), LABELS.reshape(12, 5)),
        (SCORES.reshape(12, 5, 6).movedim(2, 1), LABELS.reshape(12, 5)),
        (SCORES.reshape(6, 2, 5, 6).movedim(3, 1), LABELS.reshape(6, 1, 2, 5)),
    ],
)
def test_accuracy_in_each_layout(output, target):
    assert score(Accuracy(), output, target) == sk.accuracy_score(LABELS, PREDICTED)


def test_a_layout_that_could_be_either_needs_class_dim():
    output, target = SCORES.reshape(10, 6, 6), LABELS.reshape(10, 6)
    with pytest.raises(ValueError, match="class_dim"):
        score(Accuracy(), output, target)
    assert score(Accuracy(class_dim=-1), output, target) == sk.accuracy_score(LABELS, PREDICTED)
    assert score(PixelAccuracy(), output, target) == (output.argmax(1) == target).sum().item() / 60


@pytest.mark.parametrize("k", [1, 2, 5])
def test_top_k(k):
    assert TopK(k).name == f"top{k}"
    assert score(TopK(k)) == sk.top_k_accuracy_score(LABELS, SCORES, k=k, labels=range(6))


@pytest.mark.parametrize(("metric", "reference"), SCORERS)
@pytest.mark.parametrize("average", ["macro", "micro"])
def test_scores_are_pooled_over_the_set(metric, reference, average):
    by_class = reference(LABELS, PREDICTED, average=None, zero_division=0)
    expected = {f"{metric.name}/class_{index}": value for index, value in enumerate(by_class)}
    expected[metric.name] = reference(LABELS, PREDICTED, average=average, zero_division=0)
    assert score(metric(average, per_class=True)) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(60,), (60, 1)])
def test_a_single_score_is_a_yes_or_no(shape):
    output, truth, said = SCORES[:, 0].reshape(shape), LABELS > 2, SCORES[:, 0] > 0.5
    for metric, reference in SCORERS:
        assert score(metric("binary", threshold=0.5), output, truth) == pytest.approx(reference(truth, said))
    for metric in (Accuracy, BinaryAccuracy):
        assert score(metric(threshold=0.5), output, truth.float()) == sk.accuracy_score(truth, said)


def test_binary_accuracy_over_several_labels():
    truth = torch.eye(6)[LABELS]
    assert score(BinaryAccuracy(), SCORES, truth) == pytest.approx(1 - sk.hamming_loss(truth, SCORES > 0))


def test_confusion_matrix():
    metric = ConfusionMatrix()
    expected = sk.confusion_matrix(LABELS, PREDICTED, labels=range(6)).tolist()
    assert metric.matrix(totals(metric, uneven(SCORES, LABELS))) == expected


@pytest.mark.parametrize("ignored", [-100, 0, 255])
@pytest.mark.parametrize("metric", [Accuracy, TopK, F1, Precision, ConfusionMatrix])
def test_ignored_labels_count_for_nothing(metric, ignored):
    kept = LABELS != 0
    padded = totals(metric(ignore_index=ignored), uneven(SCORES, LABELS.where(kept, ignored)))
    assert padded == totals(metric(), uneven(SCORES[kept], LABELS[kept]))


@pytest.mark.parametrize("metric", [Accuracy(), TopK(), F1()])
def test_nothing_counted_is_no_score(metric):
    assert math.isnan(score(metric, SCORES, torch.full([60], -100)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_errors(dtype):
    output, target = (SCORES * 9).to(dtype), SCORES.flip(1).to(dtype)  # the squares overflow float16
    squared = sk.mean_squared_error(target.double(), output.double())
    assert score(MSE(), output, target) == pytest.approx(squared)
    assert score(MAE(), output, target) == pytest.approx(sk.mean_absolute_error(target.double(), output))
    assert score(PSNR(255), output, target) == pytest.approx(10 * math.log10(255**2 / squared), abs=1e-5)
    assert score(PSNR(), output, output) == math.inf


def test_a_column_is_not_broadcast_against_a_row():
    assert score(MSE(), SCORES[:, :1], SCORES[:, 0]) == 0


def test_perplexity_is_of_the_pooled_loss():
    assert of_losses(Perplexity(), [1.0, 3.0], [3, 1]) == pytest.approx(math.exp(1.5))
    assert of_losses(Perplexity(), [1e4], [1]) == math.inf


def test_loss_stats():
    losses, counts = [1e6 + 0.5, 0.0, 1e6 + 2, 1e6], [3, 0, 1, 4]
    expected = [1e6, 1e6 + 2, np.repeat(losses, counts).std()]
    assert list(of_losses(LossStats(), losses, counts).values()) == pytest.approx(expected, rel=1e-9)
    for losses, counts in (([1.0, math.nan], [1, 1]), ([math.nan, 1.0], [1, 1]), ([0.0], [0])):
        assert all(map(math.isnan, of_losses(LossStats(), losses, counts).values()))


@pytest.mark.parametrize(
    "metric", [Accuracy, TopK, BinaryAccuracy, F1, ConfusionMatrix, MAE, PSNR, Perplexity, LossStats]
)
def test_a_tally_never_reads_from_the_device(metric):
    """Tensors on the meta device have no values, so any read of one raises."""
    output = SCORES.to("meta")
    target = output if metric in (BinaryAccuracy, MAE, PSNR) else LABELS.to("meta")
    tally = metric().tally(SimpleNamespace(output=output, target=target, loss=output.mean(), count=60))
    assert {part.device.type for part in tally if torch.is_tensor(part)} == {"meta"}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: score(Accuracy(), PREDICTED), "needs scores"),
        (lambda: score(Accuracy(), SCORES, torch.zeros(60, 2)), "cannot pair"),
        (lambda: score(MSE(), SCORES, LABELS), "element by element"),
        (lambda: score(TopK(7)), "only 6 classes"),
        (lambda: score(F1("binary")), "6 classes"),
        (lambda: Accuracy().tally(SimpleNamespace(output=(SCORES,), target=LABELS)), "got tuple"),
        (lambda: F1("mean"), "one of macro"),
        (lambda: F1(per_class="no"), "true or false"),
        (lambda: PSNR(0), "above 0"),
    ],
)
def test_what_cannot_be_scored_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
