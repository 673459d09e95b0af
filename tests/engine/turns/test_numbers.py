"""Turns against the loops that people write by hand."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, softplus
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.test_examples import CONFIGS
from tests.callbacks.tools import assert_equal, near, ours
from tests.engine.plain import assert_same_weights
from tests.engine.turns import gans
from tests.engine.turns.gans import gan_job, own, wgan_job
from tests.support.training import train
from tui_trainer.config import load_config
from tui_trainer.engine.compute.seeding import derive
from tui_trainer.launch.builders import make_builder


def draws_of(step, turn):
    torch.manual_seed(derive(0, "forward", step, 0, 0, 0, turn))


def in_order(config, model):
    """With a live model, and its twin."""
    return config | {"model": model, "data": config["data"] | {"shuffle": False}}, copy.deepcopy(model)


def steps(count, size=4):
    batches = list(DataLoader(gans.samples(), size))
    return ((step, *batches[(step - 1) % len(batches)]) for step in range(1, count + 1))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def test_the_dcgan_example_equals_the_usual_loop():
    example = load_config([CONFIGS / "dcgan.yaml"], ["model.width=2"])
    model = make_builder(example).build(example.settings.model, "model")
    twin, pictures = copy.deepcopy(model), TensorDataset(torch.rand(200, 1, 28, 28))
    live = {"model": model, "data": {"train": pictures, "batch_size": 4, "shuffle": False}}
    config = {"extends": str(CONFIGS / "dcgan.yaml"), "device": "cpu", "log": {"system": False}} | live
    run = train(config, "train.epochs=1")

    net_d, net_g, criterion, losses = twin.d, twin.g, nn.BCEWithLogitsLoss(), {}
    optimizer_d = torch.optim.Adam(net_d.parameters(), lr=2e-4, betas=(0.5, 0.999), fused=True)
    optimizer_g = torch.optim.Adam(net_g.parameters(), lr=2e-4, betas=(0.5, 0.999), fused=True)
    for step, (images,) in enumerate(DataLoader(pictures, 4), 1):
        draws_of(step, "d")
        net_d.zero_grad()
        on_real = criterion(net_d(images * 2 - 1), torch.ones(4, 1))
        on_real.backward()
        fake = net_g(torch.randn(4, 64))
        on_fake = criterion(net_d(fake.detach()), torch.zeros(4, 1))
        on_fake.backward()
        optimizer_d.step()
        of_g = update(optimizer_g, criterion(net_d(fake), torch.ones(4, 1)))
        losses[step] = (on_real + on_fake).item(), of_g

    assert len(losses) == 50
    assert_same_weights(run, twin)
    assert run.values("train/d/loss") == {step: pair[0] for step, pair in losses.items()}
    assert run.values("train/g/loss") == {step: pair[1] for step, pair in losses.items()}
    assert run.values("train/loss") == {step: sum(pair) for step, pair in losses.items()}


def test_a_wgan_with_gradient_penalty_equals_the_usual_loop():
    adam = ours("Adam", lr=0.01, betas=[0.0, 0.9])
    config, twin = in_order(wgan_job(optimizer=adam, train={"steps": 50}), gans.Pair(batch_norm=False))
    run = train(config)
    of_d, of_g = (
        torch.optim.Adam(net.parameters(), 0.01, (0.0, 0.9), fused=True) for net in (twin.d, twin.g)
    )
    g_losses = {}
    for step, real, _ in steps(50):
        draws_of(step, "d")
        update(of_d, gans.critic_step(twin, [real], None))
        if step % 5 == 0:
            draws_of(step, "g")
            g_losses[step] = update(of_g, -twin.d(twin.g(torch.randn(4, 2))).mean())
    assert_same_weights(run, twin)
    assert run.values("train/g/loss") == g_losses
    assert list(run.values("lr/g")) == list(run.values("grad_norm/g")) == list(range(5, 51, 5))
    assert math.isfinite(run.values("val/d/loss")[50])  # the penalty needs gradients there too


def test_each_turn_has_its_own_schedule_and_clipping_or_the_configs():
    keys = {"scheduler": ours("StepLR", step_size=1, gamma=0.5), "train": {"epochs": 3, "clip_norm": 0.05}}
    config, twin = in_order(gan_job(drawn=False, **keys), gans.Pair())
    config["turns"]["d"] |= {"scheduler": ours("CosineAnnealingLR"), "clip_norm": 0.2}
    run = train(config)
    of_d = torch.optim.Adam(twin.d.parameters(), 0.04, fused=True)
    of_g = torch.optim.SGD(twin.g.parameters(), 0.01, momentum=0.5)
    schedulers = (
        torch.optim.lr_scheduler.CosineAnnealingLR(of_d, 3),
        torch.optim.lr_scheduler.StepLR(of_g, 1, 0.5),
    )
    for step, real, _ in steps(18):
        fake = twin.g(gans.noise(real, drawn=False))
        for turn, optimizer, limit in (("d", of_d, 0.2), ("g", of_g, 0.05)):
            optimizer.zero_grad()
            if turn == "d":
                (softplus(-twin.d(real)).mean() + softplus(twin.d(fake.detach())).mean()).backward()
            else:
                softplus(-twin.d(fake)).mean().backward()
            norm = nn.utils.clip_grad_norm_(getattr(twin, turn).parameters(), limit)
            optimizer.step()
            assert run.values(f"grad_norm/{turn}")[step] == norm.item()
            assert run.values(f"lr/{turn}")[step] == optimizer.param_groups[0]["lr"]
        for scheduler in schedulers if step % 6 == 0 else ():
            scheduler.step()
    assert_same_weights(run, twin)
    assert run.values("lr") == run.values("lr/d")


@pytest.mark.parametrize("job", [gan_job, wgan_job])
@pytest.mark.parametrize("small", [("data.batch_size=5", "train.accumulate=2"), ("memory.split=3",)])
def test_accumulated_batches_and_pieces_equal_one_large_batch(job, small):
    config = job(10, drawn=False, precision="fp64")
    one, other = train(config, run_dir="whole"), train(config, *small, run_dir="small")
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=1e-9)
    assert other.values("train/d/loss") == near(one.values("train/d/loss"))


def test_turns_share_an_encoder_and_metrics_score_the_one_with_an_output():
    turns = {
        "domain": {"match": ["encoder.*", "critic.*"], "step": own("domain_step")},
        "label": {"match": ["encoder.*", "head.*"], "step": own("label_step")},
    }
    config, twin = in_order(
        gan_job(turns=turns, metrics=["accuracy"], monitor="val/accuracy"), gans.Adapted()
    )
    run = train(config)
    of_domain, of_label = (
        torch.optim.SGD([*twin.encoder.parameters(), *part.parameters()], 0.01, momentum=0.5)
        for part in (twin.critic, twin.head)
    )
    for step, inputs, labels in steps(18):
        update(of_domain, gans.domain_step(twin, [inputs], None))
        update(of_label, cross_entropy(output := twin.head(twin.encoder(inputs)), labels))
        assert run.values("train/accuracy")[step] == (output.argmax(1) == labels).float().mean().item()
    assert_same_weights(run, twin)
    inputs, labels = gans.samples(10).tensors
    domain, label = gans.domain_step(twin, [inputs], None), gans.label_step(twin, [inputs, labels], None)
    scores = {
        name: run.values(f"val/{name}")[18] for name in ("domain/loss", "label/loss", "loss", "accuracy")
    }
    right = (label["output"].argmax(1) == labels).float().mean()
    assert list(scores.values()) == near(
        [one.item() for one in (domain, label["loss"], domain + label["loss"], right)]
    )


def test_evaluation_weighs_each_turn_by_its_own_count_or_takes_the_configs_step():
    def counting(model, batch, context):
        chosen = batch[0][batch[1] == 0, 0]
        return {
            "loss": chosen.sum() / max(1, len(chosen)) + 0 * model.g[0].weight.sum(),
            "count": len(chosen),
        }

    config = gan_job()
    config["turns"]["g"]["step"] = counting
    inputs, labels = gans.samples(10).tensors
    assert train(config).values("val/g/loss")[18] == near(inputs[labels == 0, 0].mean().item())
    run = train(gan_job(step=lambda model, batch, context: torch.tensor(float(context.turn is None))))
    assert {name: value for name, value in run.status.metrics.items() if "val/" in name} == {"val/loss": 1.0}


def test_callbacks_see_each_turn_with_its_own_gradients_alone():
    seen = []

    class Witness:
        def after_batch(self, run, batch, result, context):
            if context.training:
                seen.append((context.turn, sorted(context.shared)))

        def before_update(self, run):
            names = {name[0] for name, one in run.model.named_parameters() if one.grad is not None}
            seen.append((run.turn, names, type(run.optimizer).__name__))

        def step_end(self, run, applied):
            seen.append(run.turn)

    train(gan_job(callbacks={"witness": Witness()}, train={"steps": 2}))
    assert seen == 2 * [("d", ["fake"]), ("d", {"d"}, "Adam"), ("g", ["fake"]), ("g", {"g"}, "Adam"), None]


def test_steps_that_switch_requires_grad_as_pix2pix_does_change_nothing():
    def switching(step, trains):
        def switched(model, batch, context):
            model.d.requires_grad_(trains)
            return step(model, batch, context)

        return switched

    config = gan_job()
    config["turns"]["d"]["step"] = switching(gans.d_step, True)
    config["turns"]["g"]["step"] = switching(gans.g_step, False)
    train(config, run_dir="switching", at={4: "quit"}, code=75)
    assert_equal(train(config, run_dir="switching").weights(), train(gan_job()).weights())


def test_an_average_of_one_part_leaves_the_rest_live():
    config = gan_job(callbacks={"ema": ours("EMA", match="g.*", decay=0.5)}, train={"steps": 3})
    run = train(config, "checkpoint={every_steps: 1, keep: null}")
    expected = run.checkpoint(0)["model"]
    for step in (1, 2, 3):
        expected = {
            name: expected[name].lerp(live, 0.5) if name[0] == "g" and live.is_floating_point() else live
            for name, live in run.checkpoint(step)["model"].items()
        }
    assert_equal(dict(run.checkpoint(3)["models"]["ema"]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close(precision):
    job = wgan_job(drawn=False, train={"steps": 30})
    run, exact = train(job, f"precision={precision}"), train(job)
    skipped = run.status.skips.overflow
    assert skipped == run.status.skipped_steps and bool(skipped) == (precision == "fp16")
    assert run.values("train/d/loss")[1] == pytest.approx(exact.values("train/d/loss")[1], rel=0.02)
    assert run.values("val/d/loss")[30] < 0.5 * run.values("train/d/loss")[1]


@pytest.mark.slow
@pytest.mark.parametrize("job", [gan_job, wgan_job])
def test_compiled_parts_give_the_same_and_a_penalty_runs_uncompiled(job):
    compiled = set()

    class Witness:
        def setup(self, run):
            for name in "dg":
                getattr(run.model, name).register_forward_hook(
                    lambda _, __, output, name=name: compiled.update(
                        [name] * ("Compiled" in str(output.grad_fn))
                    )
                )

    config = job(drawn=False, callbacks={"ema": ours("EMA", decay=0.5), "witness": Witness()})
    run, eager = train(config, "compile=true", run_dir="compiled"), train(config)
    assert compiled == {"d", "g"}
    assert ("turn d runs uncompiled" in run.log) == (job is wgan_job)
    torch.testing.assert_close(run.weights(), eager.weights(), rtol=0, atol=1e-4)
    assert run.values("val/ema/d/loss") == pytest.approx(eager.values("val/ema/d/loss"), rel=1e-3)
