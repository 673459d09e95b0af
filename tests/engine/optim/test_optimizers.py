"""Other people's optimizers: factories, and those without a rate, with modes, or with odd state."""

from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.callbacks.tools import assert_equal, assert_resumes_exactly, near, ours, plain_loop, refusal
from tests.engine.jobs import replay
from tests.engine.ordinary_parts import NoRate, Packed, TwoPoints
from tests.engine.plain import assert_same_weights, plain_job
from tests.support.parts import points
from tests.support.training import assert_identical, small_job, train, write_config
from tui_trainer.cli.main import run_command
from tui_trainer.engine.checkpoints.file import read_tensors, write_tensors
from tui_trainer.engine.checkpoints.snapshot import restored, snapshot
from tui_trainer.run.events import Plan

PARTS = Path(__file__).parents[1] / "ordinary_parts.py"


def three_decays(params, lr, weight_decay=0.4):
    first, *others = params
    groups = [{"params": [first]}, {"params": others[:1], "weight_decay": 0.0}]
    groups.append({"params": others[1:], "weight_decay": weight_decay / 2})
    return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay)


def factory_job(**arguments):
    return small_job(optimizer={"_target_": f"{__file__}:three_decays", "lr": 0.01, **arguments})


def decays(run):
    return [group["weight_decay"] for group in run.checkpoint()["state"]["optimizer"]["param_groups"]]


@pytest.mark.parametrize(
    ("arguments", "changes", "expected"),
    [
        ({"weight_decay": 0.4}, [], [0.4, 0, 0.2]),
        ({"weight_decay": 0.4}, [0.1], [0.1, 0, 0.05]),
        ({}, [0.1], [0.1, 0, 0.05]),
        ({"weight_decay": 0.4}, [0, 0.1], [0.1, 0.1, 0.1]),
    ],
)
def test_a_new_weight_decay_scales_a_factorys_groups(arguments, changes, expected):
    commands = [f"set optimizer.weight_decay={decay}" for decay in changes]
    run = train(factory_job(**arguments), at={2: commands})
    assert decays(run) == pytest.approx(expected)


def heavier_head(params, lr, weight_decay=0.01):
    *body, head = params
    groups = [
        {"params": body, "weight_decay": weight_decay},
        {"params": [head], "weight_decay": 10 * weight_decay},
    ]
    return torch.optim.SGD(groups, lr=lr)


def test_a_decay_that_the_config_left_out_was_the_factorys_default():
    config = small_job(optimizer={"_target_": f"{__file__}:heavier_head", "lr": 0.01})
    run = train(config, at={2: "set optimizer.weight_decay=0.02"})
    assert decays(run) == pytest.approx([0.02, 0.2])
    assert "from 0.01 to 0.02: the groups have 0.02, 0.2" in run.log


def test_it_does_so_alike_when_live_at_a_launch_and_in_a_replay():
    config = factory_job(weight_decay=0.4)
    live = train(config, run_dir="live", at={4: "set optimizer.weight_decay=0.1"})
    train(config, run_dir="relaunched", at={4: "quit"}, code=75)
    relaunched = train(config, "optimizer.weight_decay=0.1", run_dir="relaunched")
    assert_identical(live, relaunched)
    assert_identical(live, replay(relaunched))


def test_a_factory_with_groups_of_its_own_is_refused_beside_the_configs():
    def regrouping(groups, lr):
        return torch.optim.SGD([each for group in groups for each in group["params"]], lr=lr)

    config = small_job(optimizer={"_target_": regrouping, "lr": 0.1}, groups={"biases": {"ndim": 1}})
    assert "forms groups of its own" in refusal(config)


def test_without_a_rate_none_is_logged_offered_or_steered():
    config, model = plain_job(optimizer={"_target_": NoRate})
    run = train(config, at={2: ["lr 0.5x", "set optimizer.lr=0.1"]})
    assert_same_weights(run, plain_loop(model, optimizer=NoRate(model.parameters())))
    assert not run.values("lr") and "lr" not in run.events(Plan)[-1].actions
    assert [answer[1:] for answer in run.answers()] == 2 * [(False, "this optimizer has no learning rate")]


@pytest.mark.parametrize("override", ["scheduler=StepLR", "train.warmup_steps=5", "nan.rollbacks=1"])
def test_what_needs_a_rate_is_refused_before_training(override):
    reason = refusal(small_job(optimizer={"_target_": NoRate}), override, "train.scheduler_interval=epoch")
    assert override.partition("=")[0] in reason and "has no learning rate" in reason


def test_with_modes_it_is_scored_saved_and_exported_at_its_eval_point(capsys):
    config, model = plain_job(optimizer={"_target_": TwoPoints, "lr": 0.1}, data={"val": points(10, 1)})
    run, optimizer = train(config, "checkpoint.keep=null"), TwoPoints(model.parameters(), 0.1)
    for step in (6, 12, 18):
        optimizer.train()
        plain_loop(model, optimizer=optimizer, epochs=1)
        optimizer.eval()
        torch.testing.assert_close(run.checkpoint(step)["model"], model.state_dict())
        inputs, labels = points(10, 1).tensors
        assert run.values("val/loss")[step] == near(cross_entropy(model(inputs), labels).item())
    assert_equal(run.weights(), run.checkpoint(18)["model"])
    assert_equal(run.weights(), config["model"].state_dict())
    assert run_command(["export", str(run.path), "twelve.pt", "--weights", "12"]) == 0
    assert_equal(torch.load("twelve.pt"), run.checkpoint(12)["model"])


def test_going_to_the_eval_point_and_back_changes_no_bit():
    config = small_job(optimizer={"_target_": f"{PARTS}:TwoPoints", "lr": 0.1})
    whole = assert_resumes_exactly(config)
    busy = train(config, "checkpoint.every_steps=1", "evaluation.quick_every_steps=1", run_dir="busy")
    assert_equal(busy.weights(), whole.weights())


def test_eval_gives_the_runs_own_score(capsys):
    config = small_job(optimizer={"_target_": f"{PARTS}:TwoPoints", "lr": 0.1}, final_weights="best")
    run = train(write_config(config))
    assert run_command(["eval", str(run.path), "--json"]) == 0
    assert repr(min(run.values("val/loss").values())) in capsys.readouterr().out


def test_a_callback_that_switches_the_modes_itself_does_no_harm():
    class Switch:
        def epoch_start(self, run):
            run.optimizer.train()

        def epoch_end(self, run):
            run.optimizer.eval()

    config = small_job(optimizer={"_target_": TwoPoints, "lr": 0.1})
    switched = assert_resumes_exactly(config | {"callbacks": {"switch": Switch()}})
    torch.testing.assert_close(switched.weights(), train(config).weights())


class Tagged(torch.Tensor):
    pass


def test_tensor_subclasses_come_back_from_a_file_that_holds_no_class():
    tagged = torch.arange(3.0).as_subclass(Tagged)
    tagged.scale = 0.5
    state = [Packed(torch.ones(3)), Packed(torch.zeros(3)), tagged]
    write_tensors(file := Path("state.pt"), snapshot(state))
    assert (
        not torch.serialization.get_unsafe_globals_in_checkpoint(file)
        and b"_rebuild_wrapper" not in file.read_bytes()
    )
    ones, zeros, tagged = restored(read_tensors(file))
    assert [type(each) for each in (ones, zeros, tagged)] == [Packed, Packed, Tagged]
    assert (ones.inner.tolist(), zeros.inner.tolist()) == ([1, 1, 1], [0, 0, 0])
    assert (tagged.tolist(), tagged.scale) == ([0, 1, 2], 0.5)


def test_the_lbfgs_closure_is_not_run_twice_at_the_start():
    calls = []

    def step(model, batch, context):
        calls.append(context.step)
        return cross_entropy(model(batch[0]), batch[1])

    config, _ = plain_job(step=step, optimizer=ours("LBFGS", max_iter=1), train={"epochs": 1})
    train(config)
    assert calls == [1, 2, 3, 4, 5, 6]
