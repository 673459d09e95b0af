import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.engine.plain import plain_job
from tests.support.parts import points
from tests.support.training import small_job, train


def loss_of(model, weights, dataset, rows=slice(None)):
    model.load_state_dict(weights)
    inputs, labels = dataset[rows]
    return pytest.approx(cross_entropy(model.eval()(inputs), labels).item(), rel=1e-6)


def test_named_sets_have_their_own_batch_size_sampler_and_collate():
    sizes = []

    def doubling(samples):
        sizes.append(len(samples))
        inputs, labels = torch.utils.data.default_collate(samples)
        return 2 * inputs, labels

    easy, odd = points(7, seed=1), points(9, seed=2)
    own = {"dataset": odd, "batch_size": 3, "sampler": range(1, 9, 2), "collate": doubling}
    config, model = plain_job(data={"val": {"easy": easy, "odd": own}}, train={"epochs": 1})
    run = train(config)
    doubled = torch.utils.data.TensorDataset(2 * odd.tensors[0], odd.tensors[1])
    assert run.values("val/easy/loss") == {6: loss_of(model, run.weights(), easy)}
    assert run.values("val/odd/loss") == {6: loss_of(model, run.weights(), doubled, slice(1, 9, 2))}
    assert sizes == [3, 1]
    assert run.status.monitor == "val/easy/loss"


@pytest.mark.parametrize(
    ("evaluation", "steps"),
    [
        ({"every_steps": 5}, [5, 10, 15, 18]),
        ({"every_steps": 4, "every_epochs": 1}, [4, 6, 8, 12, 16, 18]),
        ({"every_epochs": 2}, [12, 18]),
        ({"at_start": True}, [0, 6, 12, 18]),
    ],
)
def test_when_it_evaluates_and_that_training_does_not_notice(evaluation, steps):
    run = train(small_job(evaluation=evaluation))
    assert list(run.values("val/loss")) == steps
    assert run.values("train/loss") == train(small_job()).values("train/loss")


def test_before_the_first_step_and_limited_to_some_batches():
    held_out = points(20, seed=1)
    config, model = plain_job(
        data={"val": held_out, "test": held_out}, evaluation={"at_start": True, "max_batches": 2}
    )
    at_start = loss_of(model, model.state_dict(), held_out, slice(8))
    run = train(config)
    assert run.values("val/loss")[0] == at_start
    assert run.values("val/loss")[18] == loss_of(model, run.weights(), held_out, slice(8))
    assert run.values("test/loss")[18] == loss_of(model, run.weights(), held_out)


def test_the_quick_check_scores_one_fixed_batch_and_picks_nothing():
    held_out = points(20, seed=1)
    config, model = plain_job(
        data={"val": held_out},
        evaluation={"quick_every_steps": 2},
        checkpoint={"every_steps": 2, "keep": None},
        stop={"patience": 3},
    )
    run = train(config)
    assert run.values("quick/loss") == {
        step: loss_of(model, run.checkpoint(step)["model"], held_out, slice(4)) for step in range(2, 19, 2)
    }
    assert run.status.best.step in (6, 12, 18)
    assert "must not pick" in train(config, "monitor=quick/loss", code=2).ending.reason


def test_a_layer_that_the_model_keeps_in_eval_mode_stays_so():
    config, _ = plain_job(batch_norm=True, data={"val": points(5)})

    class Freeze:
        def setup(self, run):
            run.model[1].eval()

    assert train(config | {"callbacks": {"freeze": Freeze()}}).weights()["1.num_batches_tracked"] == 0


@pytest.mark.parametrize(("mode", "warns"), [("max", True), ("min", False)])
def test_a_mode_against_the_figures_own_gets_a_warning(mode, warns):
    run = train(small_job(monitor={"name": "val/loss", "mode": mode}))
    assert ("val/loss is best at its min" in run.log) == warns
