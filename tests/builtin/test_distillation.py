import copy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from tests.callbacks.tools import assert_equal, assert_resumes_exactly, near, ours, plain_loop, refusal
from tests.engine.plain import assert_same_weights, plain_job
from tests.support.parts import net, points
from tests.support.training import part, small_job, train
from tui_trainer.builtin.distillation import Distillation
from tui_trainer.launch.pretrained import pretrained

TRAINING = SimpleNamespace(training=True, step=1)


def divergence(student, teacher, temperature):
    p, q = (teacher / temperature).softmax(-1), (student / temperature).softmax(-1)
    return temperature**2 * (p * (p / q).log()).sum(-1).mean()


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_it_equals_the_formula_and_the_teacher_stays_out_of_evaluation_and_checkpoints(precision):
    teacher, calls, val = net(dropout=0.5, batch_norm=True), [], points(10, seed=1)
    twin = copy.deepcopy(teacher).eval().requires_grad_(False)
    teacher.register_forward_hook(lambda *_: calls.append(1))
    blend = ours("Ramp", initial=0.9, final=0.3, steps=18)
    loss = ours("Distillation", teacher=teacher, blend=blend, temperature=3, device="cpu")
    config, model = plain_job(loss=loss, data={"val": val}, precision=precision)
    run, softs = train(config), []

    def by_hand(inputs, labels, step):
        output, share = model(inputs), 0.9 - 0.6 * step / 18
        softs.append(divergence(output, twin(inputs), 3))
        return (1 - share) * cross_entropy(output, labels) + share * softs[-1]

    plain_loop(model, by_hand)
    torch.testing.assert_close(run.weights(), model.state_dict(), check_dtype=False, atol=1e-5, rtol=0)
    assert list(run.values("train/soft").values()) == pytest.approx([soft.item() for soft in softs], abs=1e-5)
    assert run.values("val/loss")[18] == near(cross_entropy(model(val.tensors[0]), val.tensors[1]).item())
    assert len(calls) == 18
    assert not any(torch.is_tensor(value) for value in run.checkpoint()["state"]["loss"].values())


def test_a_soft_loss_replaces_the_divergence():
    teacher = net()
    config, model = plain_job(loss=ours("Distillation", teacher=teacher, blend=1, soft_loss=ours("MSELoss")))
    run = train(config)
    assert_same_weights(
        run, plain_loop(model, lambda inputs, *_: mse_loss(model(inputs), teacher(inputs))), 1e-6
    )


def test_padding_and_masked_classes_add_nothing():
    teacher, student = torch.randn(2, 4, 5), torch.randn(2, 4, 5)
    teacher[:, 3] = student[:, 3] = -torch.inf
    target = torch.tensor([[0, 1, 2, -100, -100], [1, 1, 0, 2, -100]])
    result = Distillation(nn.Identity())(student.requires_grad_(), target, (teacher, target), TRAINING)
    kept = [scores.transpose(1, 2)[target >= 0][:, :3] for scores in (student, teacher)]
    assert result["soft"].item() == near(divergence(*kept, 2).item())
    assert torch.autograd.grad(result["loss"], student)[0].isfinite().all()


def test_a_dict_batch_reaches_the_teacher_as_keywords():
    teacher, batch = nn.Linear(4, 3), {"input": torch.randn(2, 4), "labels": torch.tensor([0, 1])}
    assert Distillation(teacher)(teacher(batch["input"]), batch["labels"], batch, TRAINING)[
        "soft"
    ].item() == near(0)


def test_a_teacher_is_built_from_its_run_or_a_checkpoint_alone():
    classes = {"_ref_": "data.train.num_classes"}
    config = small_job(data={"train": "Digits"}, model=ours("MLP", inputs=64, outputs=classes, hidden=8))
    run = train(config, "train.steps=2", run_dir="teacher")
    shutil.copy(run.folder.last, "alone.pt")
    for path in ("teacher", "teacher/model.pt", "teacher/checkpoints/last.pt", "alone.pt"):
        assert_equal(pretrained(Path(path).absolute()).state_dict(), run.weights())


def test_it_resumes_exactly_and_notices_another_teacher():
    train(small_job(), run_dir="teacher")
    config = small_job(loss=ours("Distillation", teacher=ours("Pretrained", path="teacher")))
    assert_resumes_exactly(config, stops=[4])
    train(small_job(), "train.epochs=4", run_dir="teacher")
    with pytest.warns(UserWarning, match="teacher's weights are not those"):
        train(config, "train.epochs=4", run_dir="whole")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"blend": 1.5}, "blend must be at most 1"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"device": "gpu"}, "the teacher cannot run on 'gpu'"),
        ({"teacher": "w.pt"}, "teacher must be a model"),
        ({"teacher": ours("Linear", in_features=4, out_features=5)}, "shape [4, 3], the teacher [4, 5]"),
        ({"teacher": ours("Pretrained", path="w.pt")}, "holds bare weights, so `model` must say"),
        (
            {"teacher": ours("Pretrained", path="w.pt", model=part("net", batch_norm=True))},
            "5 missing: 1.weight",
        ),
    ],
)
def test_senseless_settings_are_refused(arguments, reason):
    torch.save(net().state_dict(), "w.pt")
    assert reason in refusal(small_job(loss=ours("Distillation", teacher=part("net")) | arguments))
