from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tui_trainer.losses import adapt_loss

random = torch.Generator().manual_seed(0)
SCORES = torch.randn(6, 3, generator=random, dtype=torch.float64)
VALUES = torch.randn(6, 3, generator=random, dtype=torch.float64)
LABELS = torch.tensor([0, 2, 1, 1, 0, 2])
CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)


def call(loss, output=SCORES, target=VALUES, **options):
    return adapt_loss(loss, **options)(output, target, "the batch", "the context")


def test_a_plain_loss_is_left_as_it_is():
    assert call(nn.CrossEntropyLoss(), target=LABELS) == {"loss": F.cross_entropy(SCORES, LABELS)}


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_torch_loss_that_does_not_average_is_converted(reduction):
    module = nn.MSELoss(reduction=reduction)
    for loss in (module, partial(F.mse_loss, reduction=reduction)):
        torch.testing.assert_close(call(loss)["loss"], ((SCORES - VALUES) ** 2).mean())
    assert module.reduction == reduction


def test_a_summed_divergence_is_averaged_over_samples():
    p, log_q = VALUES.softmax(1), SCORES.log_softmax(1)
    for loss in (nn.KLDivLoss(reduction="sum"), partial(F.kl_div, reduction="sum")):
        torch.testing.assert_close(call(loss, log_q, p)["loss"], (p * (p.log() - log_q)).sum() / 6)


def test_a_converted_loss_follows_the_original_to_another_type():
    loss = nn.CrossEntropyLoss(CLASS_WEIGHTS.float(), reduction="sum")
    adapted = adapt_loss(loss)
    loss.to(torch.float64)
    assert adapted(SCORES, LABELS, None, None)["loss"] == F.cross_entropy(SCORES, LABELS, CLASS_WEIGHTS)


def test_a_users_loss_that_sums_is_refused():
    class Own(nn.MSELoss):
        def forward(self, output, target):
            return (output - target).sum()

    with pytest.raises(ValueError, match="Own has reduction 'sum'"):
        adapt_loss(Own(reduction="sum"))


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), LABELS),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.2, ignore_index=1), LABELS),
        (partial(F.nll_loss, ignore_index=0), LABELS),
        (F.cross_entropy, torch.tensor([-100, -100, 1, -100, 0, 2])),
    ],
)
def test_counts_pool_uneven_batches_to_the_loss_of_the_whole(loss, labels):
    parts = [call(loss, SCORES[rows], labels[rows], padded=True) for rows in (slice(2), slice(2, 6))]
    pooled = sum(part["loss"] * part["count"] for part in parts) / sum(part["count"] for part in parts)
    torch.testing.assert_close(pooled, loss(SCORES, labels))


def test_tokens_and_pixels_are_counted():
    scores = SCORES.reshape(2, 3, 3)
    assert call(F.cross_entropy, scores, torch.tensor([[0, 1, -100], [2, -100, -100]]))["count"] == 3
    assert call(F.cross_entropy, scores, scores.softmax(1))["count"] == 6


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_batch_of_padding_has_no_loss_and_no_gradient(smoothing):
    scores = SCORES.clone().requires_grad_()
    result = call(nn.CrossEntropyLoss(label_smoothing=smoothing), scores, torch.full([6], -100), padded=True)
    result["loss"].backward()
    assert (result["loss"], result["count"]) == (0, 0)
    assert torch.equal(scores.grad, torch.zeros_like(scores))


def test_batch_and_context_go_to_a_loss_that_names_them():
    seen = []

    def note(*arguments):
        seen.append(tuple(each for each in arguments if isinstance(each, str)))
        return torch.tensor(1.0)

    class Module(nn.Module):
        def forward(self, output, target, *, context):
            return note(output, target, context)

    for loss in (lambda o, t, batch, context: note(o, t, batch, context), lambda o, batch: note(o, batch)):
        call(loss, "o", "t")
    call(Module(), "o", "t")
    assert seen == [("o", "t", "the batch", "the context"), ("o", "the batch"), ("o", "t", "the context")]


def test_named_terms_are_summed_unless_the_total_is_given():
    terms = {"a": torch.tensor([2.0]), "b": torch.tensor(3.0), "count": 7}
    assert call(lambda o, t: terms) == {"a": 2, "b": 3, "count": 7, "loss": 5}
    assert call(lambda o, t: terms | {"loss": torch.tensor(1.0)})["loss"] == 1
    assert "loss" not in terms


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.MSELoss, "an instance"),
        (lambda o, t: o - t, r"mean, but has the shape \[6, 3\]"),
        (lambda o, t: 1.5, "returned float"),
        (lambda o, t: None, "returned NoneType"),
        (lambda o, t: {"output": o}, "neither"),
        (lambda o, t: {"loss": o.mean(), "kl": o}, "`kl` must be"),
    ],
)
def test_what_is_no_mean_loss_is_refused(loss, message):
    with pytest.raises(ValueError, match=message):
        call(loss)
