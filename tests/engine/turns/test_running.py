"""A run with turns is steered, guarded, continued and refused as any other is."""

import random

import pytest
import torch

import tui_trainer
from tests.callbacks.tools import assert_equal, assert_resumes_exactly, assert_rewinds_exactly, ours, refusal
from tests.engine.jobs import replay
from tests.engine.turns import gans
from tests.engine.turns.gans import gan_job, own, wgan_job
from tests.support.training import assert_identical, small_job, train, write_config
from tui_trainer.cli.main import run_command
from tui_trainer.engine.health.guard import Health
from tui_trainer.run.events import Diagnosed, Skipped, Spike
from tui_trainer.run.text import number

EMA = {"ema": ours("EMA", match="g.*", decay=0.9), "noise": ours("GradientNoise", std=0.01)}


@pytest.mark.parametrize("job", [gan_job, wgan_job])
def test_it_resumes_rewinds_and_forks_exactly(job):
    config = job(callbacks=EMA, scheduler=ours("CosineAnnealingLR"), checkpoint={"keep": None})
    whole = assert_resumes_exactly(config)
    assert_rewinds_exactly(config, whole)
    assert_equal(train(None, resume=whole.folder.checkpoint(6), run_dir="fork").weights(), whole.weights())


def test_rates_are_steered_together_or_alone_and_replayed():
    at = {
        2: "lr 0.5x",
        3: "lr g 3x",
        4: "lr d 0.004",
        5: "lr g undo",
        6: "lr undo",
        7: "lr 0.08",
        8: "set turns.d.optimizer.lr=0.02 turns.g.clip_norm=0.01",
        9: ["set optimizer.lr=0.1", "quit"],
    }
    train(gan_job(), at=at, code=75)
    run = train(gan_job(), at={12: "eval", 14: "rewind 12"})
    assert [run.values("lr/d")[step] for step in range(2, 11)] == pytest.approx(
        [0.04, 0.02, 0.02, 0.004, 0.004, 0.02, 0.08, 0.04, 0.04]
    )
    assert [run.values("lr/g")[step] for step in range(2, 11)] == pytest.approx(
        [0.01, 0.005, 0.015, 0.015, 0.005, 0.005, 0.02, 0.02, 0.2]
    )
    assert [text for _, _, text in run.answers()[:2]] == [
        "the rate of d went from 0.04 to 0.02, that of g went from 0.01 to 0.005",
        "the rate of g went from 0.005 to 0.015",
    ]
    assert run.status.turns == pytest.approx({"d": 2, "g": 2})
    assert_identical(run, replay(run))


def test_steering_that_reaches_no_turn_is_refused():
    words = [
        "lr x 0.5x",
        "set turns.g.optimizer.lr=1",
        "set turns.x.clip_norm=1",
        "set turns.g.every=2",
        "lr d undo",
    ]
    run = train(gan_job(), at={1: words})
    assert [(ok, text) for _, ok, text in run.answers()] == [
        (False, "there is no turn x: the turns are d, g"),
        (False, "no turn goes by turns.g.optimizer.lr; set turns.d.optimizer.lr or optimizer.lr"),
        (False, "there is no turn x: the turns are d, g"),
        (False, "turns.g.every: cannot change while the run is training"),
        (False, "there is no change of the rate to undo"),
    ]
    assert train(small_job(), at={1: "lr d 0.5x"}).answers()[0][2] == "there is no turn d: this run has none"


def test_a_callback_steers_one_turn():
    class Sender:
        def step_end(self, run, applied):
            if run.step == 2:
                run.send("lr", "g", "0.002")
                run.send("lr", "0.5x")

    run = train(gan_job(callbacks={"sender": Sender()}))
    assert (run.values("lr/d")[3], run.values("lr/g")[3]) == pytest.approx((0.02, 0.001))


def failing(steps, place="loss", **keys):
    config = gan_job(checkpoint={"every_steps": 1, "keep": None}, **keys)
    turns = config["turns"]
    turns["g"]["step"] = own("g_step", nan_in=steps, place=place)
    turns["last"] = turns["d"] | {"step": own("critic_step")}
    return config


@pytest.mark.parametrize("place", ["loss", "gradient"])
def test_a_bad_turn_is_named_and_skips_itself_and_those_after_it(place):
    run = train(failing([3], place))
    assert [(one.step, one.turn, one.cause) for one in run.events(Skipped)] == [(3, "g", place)]
    (found,) = run.events(Diagnosed)
    assert found.text.startswith("step 3, turn g: a non-finite value first appears in the")
    assert "step 3, turn g skipped" in run.log and 3 not in run.values("train/last/loss")
    before, after = run.checkpoint(2), run.checkpoint(3)
    for turn in ("g", "last"):
        assert_equal(*(one["state"]["turns"][turn]["optimizer"]["state"] for one in (before, after)))
    assert_equal(before["model"]["g.0.weight"], after["model"]["g.0.weight"])
    assert not torch.equal(before["model"]["d.0.weight"], after["model"]["d.0.weight"])
    assert after["model"]["d.1.num_batches_tracked"] == before["model"]["d.1.num_batches_tracked"] + 2
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


def test_buffers_that_an_earlier_turn_ruined_for_the_bad_one_come_back():
    def d_step(model, batch, context):
        returned = gans.d_step(model, batch, context)
        if context.step == 3:
            context.shared["fake"] = model.g(gans.noise(batch[0]) * torch.nan)
        return returned

    config = gan_job()
    config["turns"]["d"]["step"] = d_step
    run = train(config)
    assert run.status.skipped_steps == 1 and all(tensor.isfinite().all() for tensor in run.weights().values())


def test_a_rare_turn_that_always_fails_ends_the_run_and_a_rollback_lowers_all_rates():
    config = failing(list(range(7, 19)), nan={"max_in_a_row": 2})
    config["turns"]["g"]["every"] = 3
    run = train(config, code=None)
    assert (run.status.state, run.status.step) == ("diverged", 12)
    assert "2 steps in a row were skipped in turn g" in run.status.reason
    assert train(config, "nan.rollbacks=1", code=None).status.turns == {"d": 0.3, "g": 0.3, "last": 0.3}


def test_a_gans_swings_are_no_spikes_but_a_blow_up_is():
    draw = random.Random(0)
    winning = [1.4 * 0.98**step + 8 * (step % 150 == 149) for step in range(1000)]
    crossing = [draw.gauss(0, 0.001 * 1.02 ** min(step, 500)) for step in range(1000)]
    for losses in (winning, crossing):
        turn, alone = Health(swings=True), Health()
        assert not any(turn.begins_spike(loss, 10) for loss in losses) and turn.calm
        assert any(alone.begins_spike(loss, 10) for loss in losses)
        assert turn.begins_spike(-1e4, 10)

    config = gan_job()
    config["turns"]["g"]["step"] = lambda *given: gans.g_step(*given) + 100 * (given[2].step == 9)
    assert [(spike.step, spike.turn) for spike in train(config).events(Spike)] == [(9, "g")]


def test_a_shared_graph_through_weights_that_were_updated_since_is_an_error():
    def d_step(model, batch, context):
        context.shared["fooled"] = model.d(model.g(gans.noise(batch[0]))).mean()
        return model.d(batch[0]).mean()

    config = gan_job()
    config["turns"]["d"]["step"] = d_step
    config["turns"]["g"]["step"] = lambda model, batch, context: context.shared["fooled"]
    assert "modified by an inplace operation" in train(config, code=1).status.reason


class Pool:
    """As CycleGAN's, which shows the discriminator earlier fakes."""

    def __init__(self):
        self.fakes = []

    def __call__(self, model, batch, context):
        loss = gans.d_step(model, batch, context)["loss"]
        self.fakes.append(context.shared["fake"].detach())
        return loss + model.d(random.choice(self.fakes)).mean()

    def state_dict(self):
        return {"fakes": self.fakes}

    def load_state_dict(self, state):
        self.fakes = state["fakes"]


def test_neither_a_diagnosis_nor_an_evaluation_changes_a_steps_state():
    def trained(*overrides, **options):
        config = failing([3])
        config["turns"]["d"]["step"] = Pool()
        return train(config, *overrides, fresh=True, **options).weights()

    assert_equal(trained(at={4: "eval"}), trained("nan.diagnose=false", "data.val=null"))


def test_a_turn_may_sit_out_or_count_nothing_between_two_that_share_a_graph():
    def resting(model, batch, context):
        scores = model.d(model.g(gans.noise(batch[0])))
        return torch.zeros(()) if context.step % 2 else {"loss": scores.mean(), "count": 0}

    config = gan_job(train={"steps": 4})
    config["turns"] = {"d": config["turns"]["d"], "rest": {"step": resting}, "g": config["turns"]["g"]}
    config["turns"]["rest"] |= {"match": "d.*"}
    weights, plain = train(config).weights(), train(gan_job(train={"steps": 4})).weights()
    assert_equal(*({name: one[name] for name in ("d.0.weight", "g.0.weight")} for one in (weights, plain)))


def test_a_rare_turns_loss_can_be_monitored_from_before_it_has_run():
    config = gan_job(monitor="train/g/loss")
    config["turns"]["g"]["every"] = 8
    assert train(config).status.best.step in (12, 18)


@pytest.mark.slow
def test_schedule_free_optimizers_share_the_fakes():
    pytest.importorskip("schedulefree")
    config = gan_job(optimizer=ours("schedulefree.AdamWScheduleFree", lr=0.01))
    config["turns"]["g"]["every"] = 8
    assert_resumes_exactly(config)


@pytest.mark.slow
def test_a_gradient_of_a_gradient_through_a_compiled_shared_graph_is_refused():
    def g_step(model, batch, context):
        (slope,) = torch.autograd.grad(context.shared["fake"].sum(), model.g[0].weight, create_graph=True)
        return slope.square().mean()

    config = gan_job(compile={"backend": "aot_eager"})
    config["turns"]["g"]["step"] = g_step
    assert "through what turn d has shared" in refusal(config)


def test_predict_takes_the_output_of_the_turn_that_has_one():
    turns = {"domain": {"step": own("domain_step")}, "label": {"step": own("label_step")}}
    run = train(gan_job(turns=turns, model=own("Adapted")))
    assert run_command(["predict", str(run.path), "out.pt"]) == 0
    model = tui_trainer.load(run.path)
    expected = model.head(model.encoder(gans.samples(10).tensors[0]))
    torch.testing.assert_close(torch.load("out.pt")["output"], expected)


def test_check_eval_export_and_a_saved_batch(capsys):
    config = failing([3], callbacks=EMA)
    run = train(file := write_config(config))
    assert run_command(["check", str(file), "--steps", "4"]) == 0
    assert "NOT EXACT" not in capsys.readouterr().out
    assert run_command(["eval", str(run.path)]) == 0
    assert number(run.status.metrics["val/g/loss"]) in capsys.readouterr().out
    assert run_command(["export", str(run.path), "ema.pt", "--weights", "ema"]) == 0
    assert_equal(dict(torch.load("ema.pt")), dict(run.checkpoint()["models"]["ema"]))
    batch = str(run.path / run.status.diagnosis.file)
    assert run_command(["check", "--batch", batch]) == 1
    assert run_command(["check", "--batch", batch, "turns.g.step.nan_in=[]"]) == 0
    assert run_command(["find-lr", str(file)]) == 2


def test_a_turn_that_cannot_learn_is_told_of():
    class Release:
        def setup(self, run):
            run.model.g[3].requires_grad_(False)

        def start(self, run):
            run.model.g[3].requires_grad_(True)

    config = gan_job(callbacks={"release": Release()})
    config["turns"]["g"] = {"match": "g.[01].*", "step": lambda model, batch, _: model.d(batch[0]).mean()}
    config["turns"]["g"]["optimizer"] = "Adam"
    log = train(config).log
    assert "`optimizer` has no effect, as each turn has its own" in log
    assert log.count("the loss of turn g gave none of its parameters a gradient") == 1
    assert "g.3.weight, g.3.bias will not train though released" in log


@pytest.mark.parametrize(
    ("change", "line", "words"),
    [
        ({"g": {"match": "gen.*"}}, "  g:", "turns.g: matches no parameter; the model has g.0.weight"),
        ({"g": {"match": "g.0.*"}}, "turns:", "turns: no turn matches the trainable g.1.weight"),
        ({"g": {"step": None}}, "step: null", "turns.g.step: must be a target's name"),
        ({"g": {"step": ...}}, "  g:", "turns.g.step: is required"),
        ({"g": {"evry": 2}}, "evry:", "did you mean `turns.g.every`"),
        ({"g": {"every": 2}, "d": {"every": 3}}, "every: 3", "one must run in every step"),
        ({"g": {"optimizer": ours("Adam", lrr=1)}}, "lrr:", "turns.g.optimizer.lrr"),
        ({"g": {"optimizer": {"lr": 1}}}, "optimizer:", "it replaces the config's optimizer whole"),
        ({"groups": {"rest": {"ndim": 1}}}, "groups:", "groups: cannot stand beside `turns`"),
        ({"model_input": "batch"}, "model_input:", "cannot stand beside `turns`"),
        ({"memory": {"split": "auto"}}, "split:", "so give a number"),
        ({"distributed": {"shard": True}}, "shard:", "cannot stand beside `turns`"),
        ({"metrics": ["perplexity"]}, "metrics:", "each turn has its own"),
    ],
)
def test_bad_input_is_refused_with_file_and_line(change, line, words):
    config = gan_job() | {key: value for key, value in change.items() if key not in "dg"}
    for name in change.keys() & {"d", "g"}:
        turn = config["turns"][name] | change[name]
        config["turns"][name] = {key: value for key, value in turn.items() if value is not ...}
    file = write_config(config)
    reason = refusal(file)
    number = int(reason.partition("job.yaml:")[2].partition(":")[0])
    assert words in reason
    assert line in "\n".join(file.read_text().splitlines()[number - 2 : number])


def test_an_optimizer_that_reaches_past_its_turn_is_refused():
    model = gans.Pair()
    config = gan_job(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    assert "holds parameters that its turn does not match" in refusal(config)
    config["turns"] = {name: {"step": own("critic_step")} for name in ("main", "penalty")}
    assert "is turn main's already" in refusal(config)


def test_turns_in_another_order_are_another_run():
    config = wgan_job(train={"steps": 1})
    assert train(config).path != train(config | {"turns": dict(reversed(config["turns"].items()))}).path
