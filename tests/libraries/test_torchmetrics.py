"""Several objects of one class, and curves, from the real torchmetrics."""

import pytest
import torch
from sklearn import metrics as sk

from tests.callbacks.tools import near, ours
from tests.launch.distributed.conftest import two  # noqa: F401
from tests.support.parts import net, points
from tests.support.training import assert_identical, part, small_job, train

pytestmark = pytest.mark.slow

TASK = {"task": "multiclass", "num_classes": 3}
METRICS = [
    ours("torchmetrics.Accuracy", **TASK),
    ours("torchmetrics.ROC", **TASK),
    ours("torchmetrics.Accuracy", top_k=2, **TASK),
    ours("torchmetrics.PrecisionRecallCurve", thresholds=5, **TASK),
    ours("torchmetrics.MetricCollection", metrics={"roc": ours("torchmetrics.ROC", **TASK)}),
]


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_is_right_also_after_a_resume(request, ranks):
    launch = train if ranks == 1 else request.getfixturevalue("two").train
    config = small_job(model=part("net"), metrics=METRICS, monitor="val/multiclass_accuracy_2")
    config["data"]["val"] = part("points", count=41, seed=1)
    whole = launch(config, run_dir="whole")
    launch(config, run_dir="pieces", at={4: "quit"}, code=75)
    run = launch(config, run_dir="pieces")
    assert_identical(whole, run)

    model, (inputs, labels), step = net(), points(41, seed=1).tensors, run.status.step
    model.load_state_dict(run.checkpoint()["model"])
    scores = model(inputs).softmax(1).detach()
    assert run.values("val/multiclass_accuracy")[step] == near(sk.accuracy_score(labels, scores.argmax(1)))
    assert run.values("val/multiclass_accuracy_2")[step] == near(sk.top_k_accuracy_score(labels, scores, k=2))
    assert len(list((run.path / "curves").iterdir())) == 3
    saved = torch.load(run.path / "curves" / "val-multiclass_roc.pt")
    expected = sk.roc_curve(labels == 1, scores[:, 1], drop_intermediate=False)
    assert saved["step"] == step
    assert [saved["value"][axis][1].tolist() for axis in (0, 1)] == [
        near(list(rates)) for rates in expected[:2]
    ]
