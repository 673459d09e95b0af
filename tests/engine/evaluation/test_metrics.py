import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from tests.callbacks.tools import assert_resumes_exactly, near, ours, own, refusal
from tests.engine.plain import batches, plain_job
from tests.support.parts import points
from tests.support.training import small_job, train
from tui_trainer.run.events import Confusion, EpochEnded

VAL = points(50, seed=1)
INPUTS, LABELS = VAL.tensors


def scored(metrics, **keys):
    """A short run, its last values by name, and its model."""
    config, _ = plain_job(metrics=metrics, train={"epochs": 1}, **{"data": {"val": VAL}} | keys)
    run = train(config)
    return run, run.events(EpochEnded)[-1].values, config["model"].eval().requires_grad_(False)


def test_class_metrics_are_pooled_over_the_set():
    names = [
        "accuracy",
        ours("top_k", k=2),
        "precision",
        "recall",
        ours("f1", per_class=True),
        "confusion_matrix",
    ]
    run, values, model = scored(names)
    scores = model(INPUTS)
    guesses, macro = scores.argmax(1), {"average": "macro", "zero_division": 0}
    expected = {
        "accuracy": sk.accuracy_score(LABELS, guesses),
        "top2": sk.top_k_accuracy_score(LABELS, scores, k=2),
        "precision": sk.precision_score(LABELS, guesses, **macro),
        "recall": sk.recall_score(LABELS, guesses, **macro),
        "f1": sk.f1_score(LABELS, guesses, **macro),
        "f1/class_1": sk.f1_score(LABELS, guesses, average=None)[1],
    }
    assert {name: values[f"val/{name}"] for name in expected} == near(expected)
    assert run.events(Confusion)[-1].counts == sk.confusion_matrix(LABELS, guesses).tolist()


def test_an_epochs_training_figure_is_pooled_too():
    _, values, model = scored(["f1"], optimizer=ours("SGD", lr=0))
    inputs, labels = points().tensors
    assert values["train/f1"] == near(sk.f1_score(labels, model(inputs).argmax(1), average="macro"))


def test_figures_of_the_loss_and_the_users_function():
    _, values, model = scored(["perplexity", "loss_stats", own("output_size")])
    losses = [cross_entropy(model(inputs), labels).item() for inputs, labels in batches(VAL)]
    assert values["val/perplexity"] == near(math.exp(cross_entropy(model(INPUTS), LABELS)))
    stats = [values[f"val/loss_stats/{name}"] for name in ("min", "max", "std")]
    variance = np.cov(losses, aweights=[4] * 12 + [2], bias=True)
    assert stats == near([min(losses), max(losses), math.sqrt(variance)])
    assert values["val/output_size"] == near(model(INPUTS).square().mean().item())


def test_regression_and_binary_metrics():
    targets = (INPUTS[:, :3] > 0).float()
    both = TensorDataset(INPUTS, targets)
    names = ["mse", "mae", "psnr", ours("binary_accuracy", threshold=0.5)]
    _, values, model = scored(names, data={"train": both, "val": both}, loss="MSELoss")
    outputs = model(INPUTS)
    error = sk.mean_squared_error(targets, outputs)
    assert [values[f"val/{name}"] for name in ("mse", "mae", "psnr", "binary_accuracy")] == near(
        [
            error,
            sk.mean_absolute_error(targets, outputs),
            -10 * math.log10(error),
            sk.accuracy_score(targets.flatten(), outputs.flatten() > 0.5),
        ]
    )


def test_pixel_accuracy():
    images = torch.randn(10, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    both = TensorDataset(images, images.argmax(1))
    _, values, model = scored(["pixel_accuracy"], data={"train": both, "val": both}, model=nn.Conv2d(3, 3, 1))
    guesses = model(images).argmax(1)
    assert values["val/pixel_accuracy"] == near(
        sk.accuracy_score(images.argmax(1).flatten(), guesses.flatten())
    )


def test_torchmetrics_objects_score_each_model_on_its_own_and_can_be_monitored():
    task = {"task": "multiclass", "num_classes": 3}
    metrics = [
        ours("torchmetrics.AUROC", **task),
        ours("torchmetrics.Recall", average="none", **task),
        ours("torchmetrics.MetricCollection", metrics={"kappa": ours("torchmetrics.CohenKappa", **task)}),
    ]
    run, values, model = scored(
        metrics, monitor="val/multiclass_auroc", callbacks={"ema": ours("EMA", decay=0.9)}
    )
    scores = model(INPUTS).softmax(1)
    assert values["val/multiclass_auroc"] == near(sk.roc_auc_score(LABELS, scores, multi_class="ovr"))
    assert values["val/multiclass_recall/2"] == near(
        sk.recall_score(LABELS, scores.argmax(1), average=None)[2]
    )
    assert values["val/metric_collection/kappa"] == near(sk.cohen_kappa_score(LABELS, scores.argmax(1)))
    model.load_state_dict(run.checkpoint()["models"]["ema"])
    averaged = sk.roc_auc_score(LABELS, model(INPUTS).softmax(1), multi_class="ovr")
    assert values["val/ema/multiclass_auroc"] == near(averaged)


def test_metrics_of_one_class_are_numbered_in_the_configs_order():
    names = [ours("f1", average="micro"), own("output_size"), "f1", ours("f1", per_class=True)]
    _, values, model = scored(names)
    guesses = model(INPUTS).argmax(1)
    assert values["val/f1"] == near(sk.f1_score(LABELS, guesses, average="micro"))
    assert values["val/f1_2"] == near(sk.f1_score(LABELS, guesses, average="macro"))
    assert values["val/f1_3/class_1"] == near(sk.f1_score(LABELS, guesses, average=None)[1])


class Sorted:
    def reset(self):
        self.scores = []

    def update(self, output, target):
        self.scores += output[:, 0].tolist()

    def compute(self):
        ends = min(self.scores), np.float32(max(self.scores))
        return {"ends": ends, "curve": (np.arange(len(self.scores)), torch.tensor(sorted(self.scores)))}


def test_a_curve_goes_to_a_file_and_the_numbers_beside_it_are_logged():
    run, values, model = scored([Sorted()], evaluation={"quick_every_steps": 2})
    expected = model(INPUTS)[:, 0].sort().values
    assert [values[f"val/sorted/ends/{end}"] for end in (0, 1)] == near(expected[[0, -1]].tolist())
    (file,) = (run.path / "curves").iterdir()
    saved = torch.load(file)
    assert (file.name, saved["step"], file.name in run.log) == ("val-sorted-curve.pt", 6, True)
    torch.testing.assert_close(saved["value"], (torch.arange(50), expected))


def test_an_epochs_figures_are_the_same_after_a_resume():
    config = small_job(metrics=[ours("f1", per_class=True), "loss_stats", "perplexity", own("output_size")])
    whole = assert_resumes_exactly(config, stops=[4, 9])
    broken = train(config, run_dir="broken")
    assert [row.values for row in whole.events(EpochEnded)] == [
        row.values for row in broken.events(EpochEnded)
    ]


@pytest.mark.parametrize(
    ("metrics", "reason"),
    [
        (["accuracy", "accuracy"], "would both be called accuracy"),
        (["accuracy", ours("f1") | {"name": "accuracy"}], "would both be called accuracy"),
        (["mse"], "compares element by element"),
        ([lambda output, target: output], "must give the batch's mean"),
    ],
)
def test_an_unfit_metric_is_refused(metrics, reason):
    assert reason in refusal(small_job(metrics=metrics))


def test_a_step_may_give_its_output_in_evaluation_alone():
    def step(model, batch, context):
        if context.training:
            return cross_entropy(model(batch[0]), batch[1])
        return {"output": [{"label": row.argmax()} for row in model(batch[0])], "target": list(batch[1])}

    def found(outputs, targets):
        return np.mean([one["label"] == label for one, label in zip(outputs, targets, strict=True)])

    config, model = plain_job(step=step, metrics=[found], data={"val": VAL})
    run = train(config | {"monitor": {"name": "val/found", "mode": "max"}, "final_weights": "last"})
    model.load_state_dict(run.weights())
    assert run.values("val/found")[18] == near(sk.accuracy_score(LABELS, model(INPUTS).argmax(1)))
    assert not run.values("train/found") and run.log.count("no `output` in training") == 1


@pytest.mark.parametrize("metric", ["accuracy", ours("torchmetrics.MeanSquaredError")])
def test_an_evaluation_without_output_is_refused(metric):
    config = small_job(
        step=lambda model, batch, _: cross_entropy(model(batch[0]), batch[1]), metrics=[metric]
    )
    assert "needs the step function to return `output` and `target`" in train(config, code=None).ending.reason
