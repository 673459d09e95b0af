import io
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tui_trainer.builtin.losses import AuxiliaryLoss, SequenceLoss, WeightedLoss
from tui_trainer.builtin.schedules import Ramp
from tui_trainer.losses import adapt_loss


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def labels(*shape):
    return torch.randint(3, shape, generator=torch.Generator().manual_seed(0))


OUTPUT, TARGET = normal(4, 3), normal(4, 3, seed=1)
SQUARED, ABSOLUTE = ((OUTPUT - TARGET) ** 2).mean(), (OUTPUT - TARGET).abs().mean()


def call(loss, output=OUTPUT, target=TARGET, step=1, training=True):
    return adapt_loss(loss)(output, target, (output, target), SimpleNamespace(step=step, training=training))


def two_terms(**weights):
    return WeightedLoss({"l2": nn.MSELoss(), "l1": nn.L1Loss()}, weights)


def own_terms(output, batch):
    return {"l2": F.mse_loss(output, batch[1]), "l1": F.l1_loss(output, batch[1])}


@pytest.mark.parametrize(
    ("ramp", "expected"),
    [
        (Ramp(steps=4), [0.25, 0.5, 0.75, 1, 1, 1]),
        (Ramp(3, 1, steps=2, after=2), [3, 3, 2, 1, 1, 1]),
        (Ramp(steps=3, shape="cosine"), [0.25, 0.75, 1, 1, 1, 1]),
        (Ramp(1, 1000, steps=3, after=1, shape="geometric"), [1, 10, 100, 1000, 1000, 1000]),
    ],
)
def test_ramp(ramp, expected):
    assert [ramp(step) for step in range(1, 7)] == pytest.approx(expected)


@pytest.mark.parametrize("weight", [0.25, Ramp(steps=20), lambda step: step / 20])
def test_terms_are_logged_unweighted_beside_their_weights(weight):
    expected = {"loss": SQUARED + ABSOLUTE / 4, "l2": SQUARED, "l1": ABSOLUTE}
    expected |= {"weight/l2": 1.0, "weight/l1": 0.25}
    assert_close(call(two_terms(l1=weight), step=5), expected)
    assert_close(call(WeightedLoss(own_terms, {"l1": weight}), step=5), expected)


def test_the_gradient_is_that_of_the_weighted_sum():
    output = OUTPUT.clone().requires_grad_()
    call(two_terms(l2=3, l1=0.5), output)["loss"].backward()
    assert_close(output.grad, (6 * (OUTPUT - TARGET) + 0.5 * (OUTPUT - TARGET).sign()) / 12)


def test_a_term_made_of_named_terms_takes_weights_at_both_levels():
    loss = WeightedLoss({"fit": own_terms, "size": lambda o, t: o.mean()}, {"fit": 2, "l1": 3, "size": -1})
    assert_close(call(loss)["loss"], 2 * (SQUARED + 3 * ABSOLUTE) - OUTPUT.mean())


def test_a_live_weight_survives_a_checkpoint_and_goes_with_a_rewind():
    loss = two_terms(l1=Ramp(steps=10))
    before, file = loss.state_dict(), io.BytesIO()
    loss.set_weight("l1", 7)
    torch.save(loss.state_dict(), file)
    resumed = two_terms(l1=Ramp(steps=10))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(call(resumed)["loss"], SQUARED + 7 * ABSOLUTE)
    resumed.set_weight("l1", Ramp(steps=2))
    assert call(resumed)["weight/l1"] == 0.5
    loss.load_state_dict(before)
    assert call(loss)["weight/l1"] == 0.1


@pytest.mark.parametrize(("name", "value"), [("l3", 1), ("l1", float("nan")), ("l1", "high"), ("l1", True)])
def test_a_wrong_live_weight_is_refused_and_changes_nothing(name, value):
    loss = WeightedLoss(own_terms, {"l1": 2})
    before = call(loss)
    with pytest.raises(ValueError, match=f"weights.{name}"):
        loss.set_weight(name, value)
    assert call(loss) == before


def test_a_term_may_be_absent_from_evaluation():
    def terms(output, target, context):
        return {"fit": output.mean()} | ({"soft": target.mean()} if context.training else {})

    loss = WeightedLoss(terms, {"soft": 2})
    assert call(loss, training=False)["loss"] == OUTPUT.mean()
    assert_close(call(loss)["loss"], OUTPUT.mean() + 2 * TARGET.mean())


def test_the_first_term_gives_the_count_and_what_metrics_see():
    loss = WeightedLoss({"ce": AuxiliaryLoss(nn.CrossEntropyLoss()), "size": lambda o, t: o[1].mean()})
    result = call(loss, (OUTPUT, TARGET), torch.tensor([0, -100, 1, 2]))
    assert result["count"] == 3
    assert result["output"] is OUTPUT


@pytest.mark.parametrize("wrap", [lambda loss: WeightedLoss({"type": loss}), AuxiliaryLoss, SequenceLoss])
def test_a_wrapped_module_moves_and_is_saved_with_its_wrapper(wrap):
    inner = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    loss = wrap(inner).to(torch.float64)
    assert inner.weight.dtype == torch.float64
    assert [value.tolist() for value in loss.state_dict().values() if torch.is_tensor(value)] == [[1, 2, 3]]


@pytest.mark.parametrize("pack", [tuple, list, lambda heads: dict(zip("zab", heads, strict=True))])
@pytest.mark.parametrize(("weight", "factors"), [(0.3, (0.3, 0.3)), ([0.5, 2], (0.5, 2))])
def test_heads_are_summed_in_training(pack, weight, factors):
    heads = [normal(4, 3, seed=seed) for seed in (2, 3, 4)]
    first, second, third = (((head - TARGET) ** 2).mean() for head in heads)
    expected = {"output": heads[0], "head_0": first, "head_1": second, "head_2": third}
    expected["loss"] = first + factors[0] * second + factors[1] * third
    assert_close(call(AuxiliaryLoss(nn.MSELoss(), weight), pack(heads)), expected)


@pytest.mark.parametrize("output", [OUTPUT, (OUTPUT, OUTPUT + 1)])
def test_evaluation_uses_the_first_head(output):
    result = call(AuxiliaryLoss(nn.MSELoss()), output, training=False)
    assert_close(result, {"loss": SQUARED, "output": OUTPUT})


def test_a_head_that_is_switched_off_is_passed_over():
    result = call(AuxiliaryLoss(nn.MSELoss(), [5, 2]), (OUTPUT, None, OUTPUT))
    assert_close(result["loss"], 3 * SQUARED)


# Time, classes and at times the batch are all of size 3, so that no size gives the layout away.
@pytest.mark.parametrize(
    ("loss", "shape", "dim", "target", "target_dim"),
    [
        (F.cross_entropy, (3, 3, 3), 1, labels(3, 3), 1),
        (F.cross_entropy, (3, 4, 3), 0, labels(3, 4), 0),
        (F.cross_entropy, (3, 3, 3), -1, labels(3, 3), 1),
        (F.cross_entropy, (3, 3, 3), 0, labels(3), None),
        (F.cross_entropy, (4, 3, 3), 1, labels(4), None),
        (F.mse_loss, (3, 3, 3), 2, normal(3, 3, 3, seed=1), 2),
        (F.mse_loss, (3, 3, 3), 1, normal(3, 3, seed=1), None),
    ],
)
def test_a_sequence_loss_equals_a_loop_over_time(loss, shape, dim, target, target_dim):
    output = normal(*shape).requires_grad_()
    expected = sum(
        loss(output.select(dim, t), target if target_dim is None else target.select(target_dim, t))
        for t in range(3)
    )
    result = call(SequenceLoss(loss, dim), output, target)
    assert_close(result["loss"], expected)
    assert_close(torch.autograd.grad(result["loss"], output), torch.autograd.grad(expected, output))
    assert result["count"] == shape[1 if dim == 0 else 0]
    assert_close(result.get("output"), output.select(dim, 2) if target_dim is None else None)


def test_named_terms_are_summed_over_time_and_padding_adds_nothing():
    output, target = normal(2, 3, 3), torch.tensor([[0, 1, -100], [2, -100, -100]])
    plain = sum(F.cross_entropy(output[:, t], target[:, t]) for t in range(2))
    result = call(SequenceLoss(WeightedLoss({"ce": nn.CrossEntropyLoss()}, {"ce": 2})), output, target)
    assert_close(result, {"loss": 2 * plain, "ce": plain, "weight/ce": 2.0, "count": 2})


def test_what_each_slice_shows_to_metrics_is_put_together_again():
    output = normal(2, 4, 3)
    loss = SequenceLoss(lambda o, t: {"loss": o.mean(), "output": o.exp()})
    assert_close(call(loss, output, output)["output"], output.exp())


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: WeightedLoss({"a": "MSELoss"}), "terms.a is the text.*{_target_: MSELoss}"),
        (lambda: AuxiliaryLoss("MSELoss"), "write {_target_: MSELoss}"),
        (lambda: SequenceLoss("MSELoss"), "write {_target_: MSELoss}"),
        (lambda: SequenceLoss(nn.MSELoss), "must be a loss"),
        (lambda: WeightedLoss({}), "terms must map"),
        (lambda: WeightedLoss(nn.MSELoss()), "terms must map"),
        (lambda: WeightedLoss({"loss": nn.MSELoss()}), "cannot be named 'loss'"),
        (lambda: WeightedLoss(own_terms, [1, 2]), "weights must map"),
        (lambda: two_terms(l3=1), "weights.l3 belongs to no term. The terms are: l2, l1"),
        (lambda: call(WeightedLoss(own_terms, {"l3": 1})), "weights.l3 belongs to no term"),
        (lambda: call(WeightedLoss({"both": two_terms()}, {"l1": 2})), "weights.l1 belongs to no term"),
        (lambda: call(WeightedLoss(lambda o, t: o.mean())), "dict of named terms"),
        (lambda: call(WeightedLoss({"l1": own_terms})), "two of the loss's terms are named 'l1'"),
        (lambda: call(two_terms(l1=lambda step: None), step=3), "weights.l1 at step 3"),
        (lambda: Ramp(steps=0), "steps must be at least 1"),
        (lambda: Ramp(steps=5, shape="geometric"), "above 0"),
        (lambda: call(AuxiliaryLoss(nn.MSELoss(), [1, 1]), (OUTPUT, OUTPUT)), "2 number.*1 head"),
        (lambda: call(SequenceLoss(nn.MSELoss()), (OUTPUT, OUTPUT)), "one tensor"),
        (lambda: call(SequenceLoss(nn.MSELoss(), 2)), "no slices along 2"),
        (lambda: call(SequenceLoss(F.cross_entropy), normal(2, 5, 3), labels(2, 4)), "Check time_dim"),
        (lambda: call(SequenceLoss(F.cross_entropy), normal(2, 3), labels(2)), "needs a time axis"),
        (lambda: call(SequenceLoss(nn.CrossEntropyLoss()), normal(2, 3), labels(2)), "needs a time axis"),
        (lambda: call(SequenceLoss(nn.CrossEntropyLoss()), normal(2, 3), normal(2, 3)), "needs a time axis"),
    ],
)
def test_settings_that_make_no_sense_are_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
