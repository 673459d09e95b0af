import pytest
import torch
from PIL import Image

from tests.callbacks import parts
from tests.callbacks.tools import (
    assert_equal,
    assert_resumes_exactly,
    assert_rewinds_exactly,
    near,
    ours,
    own,
    plain_loop,
    refusal,
)
from tests.engine.plain import assert_same_weights, batches, plain_job
from tests.support.parts import points
from tests.support.training import part, small_job, train


def periodic(function, **when):
    return {"call": ours("Periodic", function=function, **when)}


def test_it_gets_the_steps_batch_and_output_and_changes_nothing():
    seen, outputs = {}, {}

    def look(run, model, batch, output, target):
        model(batch[0])  # would move BatchNorm's statistics in training mode
        assert run.step not in seen
        seen[run.step] = (batch[0], target, output)

    config, model = plain_job(batch_norm=True, callbacks=periodic(look, every_steps=4, every_epochs=2))
    run = train(config)

    def loss(inputs, labels, step):
        outputs[step] = (inputs, labels, model(inputs))
        return torch.nn.functional.cross_entropy(outputs[step][2], labels)

    assert_same_weights(run, plain_loop(model, loss))
    assert_equal(seen, {step: outputs[step] for step in (4, 8, 12, 16)})


def test_it_logs_scalars_text_and_images():
    def report(run):
        run.log("own/epoch", run.epoch)
        run.log_text(f"[bold] after {run.step}")
        run.log_image("ramp", torch.tensor([[0.0, 1.0]]))
        return {"half": torch.tensor(run.step / 2)}

    run = train(plain_job(callbacks=periodic(report, every_epochs=1))[0])
    assert (run.values("own/epoch"), run.values("train/half")) == ({6: 1, 12: 2, 18: 3}, {6: 3, 12: 6, 18: 9})
    assert "[bold] after 12" in run.log
    with Image.open(run.path / "images" / "ramp-00000012.png") as image:
        assert image.tobytes() == bytes([0, 0, 0, 255, 255, 255])


@pytest.mark.parametrize(("count", "samples"), [(2, 8), ("all", 10)])
def test_on_evaluation_batches_its_scalars_are_averaged(count, samples):
    def mean_input(batch, split):
        assert split == "val"
        return {"input": batch[0].mean()}

    val = points(10, seed=1)
    config, _ = plain_job(data={"val": val}, callbacks=periodic(mean_input, evaluation_batches=count))
    run = train(config, "evaluation.quick_every_steps=2")
    assert run.values("val/input")[6] == near(val.tensors[0][:samples].mean().item())


def test_a_shrinking_data_set_equals_a_plain_loop():
    callbacks = periodic(parts.drop_easiest, every_epochs=1)
    config, model = plain_job(data={"train": parts.Shrinkable()}, callbacks=callbacks)
    run, dataset, optimizer = train(config), parts.Shrinkable(), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for _ in range(3):
        plain_loop(model, optimizer=optimizer, epochs=1, loader=batches(dataset))
        with torch.no_grad():
            parts.drop_easiest(model, dataset)
    assert_same_weights(run, model)
    assert run.values("train/kept") == {6: 18, 11: 14, 15: 10}


def test_a_data_set_that_shrinks_mid_epoch_resumes_exactly():
    config = small_job(callbacks=periodic(own("drop_easiest", count=2), every_steps=4))
    config["data"]["train"] = own("Shrinkable")
    whole = assert_resumes_exactly(config, stops=(4, 5, 8))
    assert_rewinds_exactly(config, whole)
    assert whole.values("train/kept") == {4: 20, 8: 18, 12: 16, 16: 14}


def test_a_data_set_that_shrinks_without_a_state_is_warned_about():
    def halve(dataset):
        dataset.tensors = [tensor[:12] for tensor in dataset.tensors]

    assert "has no state_dict" in train(plain_job(callbacks=periodic(halve, every_epochs=1))[0]).log


def test_a_data_set_with_a_share_held_out_cannot_shrink():
    config = small_job(callbacks=periodic(own("drop_easiest"), every_epochs=1))
    config["data"] |= {"train": own("Shrinkable"), "val": 0.2}
    assert "Give data.val a data set of its own" in refusal(config)


def test_a_callable_object_is_checkpointed():
    whole = assert_resumes_exactly(
        small_job(callbacks=periodic(own("Counter"), every_steps=5, every_epochs=1))
    )
    assert whole.values("train/calls") == {5: 1, 6: 2, 10: 3, 12: 4, 15: 5, 18: 6}


def test_objects_and_plain_data_are_saved_along_and_restored_in_place():
    values = {"notes": {}, "steps": [], "total": ours("torch.zeros", _args_=[1]), "counter": own("Counter")}
    shared = {name: {"_ref_": f"vars.{name}"} for name in values}
    callbacks = periodic(own("take_notes", **shared), every_steps=2)
    config = small_job(
        vars=values, callbacks=callbacks | {"kept": ours("Saved", classes=["a", "b"], **shared)}
    )
    whole = assert_resumes_exactly(config)
    assert_rewinds_exactly(config, whole)
    saved = whole.checkpoint()["state"]["callbacks/kept"]
    assert (saved["classes"], saved["steps"], saved["total"]) == (["a", "b"], list(range(2, 19, 2)), 90)


@pytest.mark.parametrize(
    ("callback", "reason"),
    [
        (ours("Periodic", function=own("drop_easiest")), "give every_steps, every_epochs or"),
        (
            ours("Periodic", function=own("take_notes"), every_steps=1),
            "nothing gives the function its `notes`",
        ),
        (ours("Periodic", function=own("drop_easiest"), evaluation_batches=1), "cannot take `dataset`"),
        (ours("Periodic", function=lambda: 3, every_steps=1), "a dict of scalars or nothing, not int"),
        (ours("Saved", points=part("points")), "points is a TensorDataset, which a checkpoint cannot hold"),
        (ours("Saved"), "name what to save"),
    ],
)
def test_senseless_settings_are_refused(callback, reason):
    assert reason in refusal(small_job(callbacks={"it": callback}))


def test_a_streams_epoch_has_no_last_batch():
    config = small_job(callbacks=periodic(own("Counter"), every_epochs=1))
    config["data"]["train"] = own("Positioned")
    assert "use every_steps" in refusal(config)
