"""Loops of many shapes under `watch`, which has the same hooks as `tui-trainer run`."""

import copy
import gc
import math
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import tui_trainer
from tests.support.process import wait_for
from tests.watching.tools import by_step, curves, status
from tui_trainer.run.commands import parse_command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.reader import FolderLink
from tui_trainer.watching import probe, steps

INPUTS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(model):
    return (model(INPUTS) - 1).square().mean()


def update(model, *optimizers):
    model.zero_grad()
    (loss := loss_of(model)).backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.item()


def watch():
    return tui_trainer.watch(run_dir="run")


def ask(*words):
    """Returns once the next step is sure to carry it out, and gives the function that gets the answer."""
    link, command = FolderLink(RunFolder(Path("run").absolute())), parse_command(words, "ctl")
    wait_for(lambda: probe.active._line[0].meeting is None)
    link.send(command)

    def answer():
        return next((one for one in link.status().answers if one.id == command.id), None)

    wait_for(lambda: probe.active._line[0].meeting or answer())
    return lambda: wait_for(answer)


def test_loss_rate_and_norm_with_accumulation_and_checkpointing(monkeypatch):
    monkeypatch.setattr(steps, "_NORM_SECONDS", 0)
    model, losses, rates, norms = net(), [], [], []
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    with watch():
        for _ in range(9):
            optimizer.zero_grad()
            losses.append(0.0)
            for half in INPUTS.clone().requires_grad_().chunk(2):
                loss = checkpoint(lambda x: model(x).square().mean(), half, use_reentrant=True) / 2
                loss.backward()
                losses[-1] += loss.item()
                loss.detach().mul_(100)  # as an all-reduce for logging does
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            norms.append(torch.cat([one.grad.flatten() for one in model.parameters()]).norm().item())
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
    recorded = curves()
    assert (recorded["train/loss"], recorded["lr"]) == (by_step(losses), by_step(rates))
    assert recorded["grad_norm"] == pytest.approx(by_step(norms), rel=1e-6)
    assert (status().state, status().step) == ("finished", 9)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("divided", [False, True])
def test_the_loss_scale_is_taken_off_and_an_overflow_is_a_skipped_step(monkeypatch, fused, divided):
    monkeypatch.setattr(steps, "_NORM_SECONDS", 0)
    model, scaler, losses, norms = net(), torch.amp.GradScaler("cpu"), [], {}
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with watch():
        for step in range(1, 7):
            optimizer.zero_grad()
            scaled = scaler.scale(loss := loss_of(model))
            (scaled / 4 if divided else scaled).backward()
            losses.append(loss.item() / (4 if divided else 1))
            if step in (1, 4):
                model[0].bias.grad[0] = math.inf
            else:
                norms[step] = nn.utils.get_total_norm([one.grad for one in model.parameters()]).item()
                norms[step] /= scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
    assert curves()["train/loss"] == by_step(losses)
    assert curves()["grad_norm"] == pytest.approx(norms, rel=1e-6)
    assert (status().skips.overflow, status().skips.gradient) == (2, 0)


def test_non_finite_steps_are_counted_and_left_to_the_script(capsys):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch():
        for step in range(1, 301):
            optimizer.zero_grad()
            (loss_of(model) + (math.nan if step in (3, 4) or step > 100 else 0)).backward()
            optimizer.step()
    ended = status()
    assert (ended.skips.loss, ended.skips.in_a_row, ended.skipped_steps) == (202, 200, 0)
    assert capsys.readouterr().err.count("its loss is not finite") == 2


SCHEDULERS = {
    "none": lambda optimizer: None,
    "recursive": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12),
    "absolute": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12),
}


class Derived(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_steering_the_rate_equals_the_change_by_hand(name):
    torch.optim.SGD(net().parameters())  # so that torch has hooked the base class too

    def train(before, after):
        model = net()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
        optimizer = Derived(groups, 0.1, momentum=0.9)
        scheduler = SCHEDULERS[name](optimizer)
        for step in range(1, 11):
            before(step, optimizer.param_groups)
            update(model, optimizer)
            after(optimizer.param_groups)
            if scheduler is not None:
                scheduler.step()
        return model.state_dict()

    commands, own, used = {2: "0.5x", 4: "0.003", 7: "undo"}, {}, []

    def scale(step, groups):
        own[step] = [group["lr"] for group in groups]
        for group in groups:
            if step in (5, 6, 7):
                group["lr"] = group["lr"] / own[5][0] * 0.003
            elif step >= 3:
                group["lr"] *= 0.5
        used.append(groups[0]["lr"])

    def restore(groups):
        for group, rate in zip(groups, own[max(own)], strict=True):
            group["lr"] = rate

    with watch():
        steered = train(lambda step, _: step in commands and ask("lr", commands[step]), lambda _: None)
    torch.testing.assert_close(steered, train(scale, restore), rtol=0, atol=0)
    assert curves()["lr"] == by_step(used)
    assert (used[4], status().lr_factor) == (0.003, 0.5)


def test_a_closure_sees_and_writes_the_scripts_own_rate():
    model, seen = net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def closure():
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.param_groups[0]["lr"] = len(seen) / 8
        update(model)

    with watch():
        optimizer.step(closure)
        ask("lr", "0.5x")
        optimizer.step(closure=closure)
        optimizer.step(closure)
        optimizer.step(closure)
    assert seen == [0.1, 1 / 8, 2 / 8, 3 / 8]
    assert curves()["lr"] == by_step([1 / 8, 2 / 8, 3 / 16, 4 / 16])


def test_an_update_that_raises_is_no_step_and_leaves_the_rate_alone():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch():
        update(model, optimizer)
        ask("lr", "0.5x")
        update(model, optimizer)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        assert optimizer.param_groups[0]["lr"] == 0.1
        update(model, optimizer)
    assert curves()["lr"] == by_step([0.1, 0.1, 0.05])


def test_several_optimizers_are_steered_together_and_saved_after_the_last():
    model, losses = net(), []
    first, second = (torch.optim.SGD(part.parameters(), 0.1) for part in (model[0], model[2]))
    with watch():
        losses += [update(model, first, second) for _ in range(2)]
        saved = ask("save")
        losses.append(update(model, first, second))
        weights = copy.deepcopy(model.state_dict())
        assert saved().ok
        ask("lr", "0.5x")
        losses.append(update(model, first, second))
        before = model[2].bias.item()
        losses.append(update(model, first, second))
    assert model[2].bias.item() == pytest.approx(before - 0.05 * model[2].bias.grad.item())
    assert curves()["train/loss"] == by_step(losses)
    content = torch.load("run/checkpoints/step-00000003.pt")
    assert (content["format"], content["step"], content["optimizer"]) == (1, 3, first.state_dict())
    assert content["all_optimizers"] == [first.state_dict(), second.state_dict()]
    torch.testing.assert_close(content["model"], weights, rtol=0, atol=0)


def test_the_steps_go_on_when_a_later_stage_has_a_new_optimizer():
    model, losses = net(), []
    stages = [torch.optim.SGD(model[2].parameters(), 0.1), torch.optim.Adam(model.parameters(), 0.01)]
    with watch():
        for optimizer in stages:
            losses += [update(model, optimizer) for _ in range(4)]
    assert curves()["train/loss"] == by_step(losses)
    assert curves()["lr"] == by_step([0.1] * 4 + [0.01] * 4)


def test_a_new_model_takes_over_but_two_that_take_turns_do_not():
    actor, critic = net(), net()
    optimizers = [torch.optim.SGD(actor.parameters(), 0.1), torch.optim.SGD(critic.parameters(), 0.01)]
    with watch():
        for turn in range(5):
            for _ in range(4):
                update((actor, critic)[turn % 2], optimizers[turn % 2])
        ask("save")
        update(actor, optimizers[0])
        optimizers.clear()
        optimizers.append(torch.optim.SGD((fold := net()).parameters(), 0.5))
        update(fold, *optimizers)
    assert curves()["lr"] == by_step([0.1] * 13 + [0.5])
    saved = torch.load("run/checkpoints/last.pt")["all_models"]
    torch.testing.assert_close(saved, [actor.state_dict(), critic.state_dict()])


def test_a_traced_model_is_found_among_frozen_objects(request):
    model = torch.fx.symbolic_trace(net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    gc.freeze()
    request.addfinalizer(gc.unfreeze)
    with watch():
        update(model, optimizer)
        ask("save")
        update(model, optimizer)
    torch.testing.assert_close(torch.load("run/checkpoints/last.pt")["model"], model.state_dict())


def test_a_save_holds_the_whole_model_without_its_wrapper_and_all_else_that_trains():
    model, other, loose = net(), nn.Linear(1, 1), torch.ones(1, requires_grad=True)
    wrapped = nn.DataParallel(model)
    optimizer = torch.optim.SGD([*model[2].parameters(), *other.parameters(), loose], 0.1)
    with watch():
        update(wrapped, optimizer)
        saved = ask("save")
        update(wrapped, optimizer)
        assert saved().text == "saved step 2 to run/checkpoints/step-00000002.pt"
    content = torch.load("run/checkpoints/last.pt")
    net().load_state_dict(content["model"])
    torch.testing.assert_close(content["all_models"], [model.state_dict(), other.state_dict()])
    assert content["parameters"] == [loose]


def test_stop_saves_and_interrupts(request):
    earlier = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # commands in this process leave theirs
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(KeyboardInterrupt), watch():
        update(model, optimizer)
        ask("stop")
        update(model, optimizer)
    ended = status()
    assert (ended.state, ended.ended_by, ended.exit_code, ended.checkpoint_step) == (
        "interrupted",
        "stop",
        75,
        2,
    )


def test_a_stop_that_cannot_save_is_refused_and_the_script_goes_on(monkeypatch):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monkeypatch.setattr(torch, "save", lambda _, file: Path("/dev/full").write_bytes(b"."))
    with watch():
        update(model, optimizer)
        answer = ask("stop")
        update(model, optimizer)
        assert (answer().ok, answer().text) == (False, "nothing was saved: No space left on device")
        update(model, optimizer)
    assert (status().state, status().step) == ("finished", 3)
    assert not list(Path("run/checkpoints").iterdir())


def test_what_it_cannot_do_is_refused_with_a_reason_and_not_offered():
    model = net()
    with watch():
        update(model, torch.optim.SGD(model.parameters(), 0.1))
        for words in (
            ["eval"],
            ["rewind", "1"],
            ["set", "seed=1"],
            ["pin", "1"],
            ["drop", "1"],
            ["input", "y"],
        ):
            answer = ask(*words)()
            assert not answer.ok and "script" in answer.text
        assert status().actions == ("save", "lr", "pause", "continue", "stop", "quit")


def test_a_change_that_would_miss_a_rank_is_refused(monkeypatch):
    monkeypatch.setattr("tui_trainer.launch.watched.ranks._JOINING_SECONDS", 0)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    model = net()
    with watch():
        update(model, torch.optim.SGD(model.parameters(), 0.1))
        wait_for(lambda: status().actions == ("quit",))
        assert ask("lr", "0.5x")().text == "it would reach only 1 of the script's 2 ranks"


def test_an_error_of_ours_ends_the_watching_with_one_warning_and_keeps_the_rate(monkeypatch, capsys):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch():
        update(model, optimizer)
        ask("lr", "0.5x")
        update(model, optimizer)
        monkeypatch.setattr(steps, "rate_of", lambda _: 1 / 0)
        for _ in range(3):
            before = model[2].bias.item()
            update(model, optimizer)
            assert model[2].bias.item() == pytest.approx(before - 0.05 * model[2].bias.grad.item())
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert len(warnings) == 1 and "ZeroDivisionError" in warnings[0]
    assert (status().state, status().step) == ("finished", 2)


def test_log():
    tui_trainer.log({"nobody": 1.0})
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch():
        tui_trainer.log({"val/loss": 9, "early": 1})
        for step in range(1, 4):
            update(model, optimizer)
            tui_trainer.log({"[b]é\x1b": torch.tensor(step), "lr": True})
        tui_trainer.log({"val/loss": 0.25})
        tui_trainer.log({"late": 5}, step=2)
        with pytest.raises(ValueError, match="0 or more"):
            tui_trainer.log({"late": 5}, step=-1)
    recorded = curves()
    assert recorded["val/loss"] == {0: 9, 3: 0.25}
    assert (recorded["early"], recorded["late"], "nobody" in recorded) == ({0: 1}, {2: 5}, False)
    assert (recorded["[b]é\x1b"], recorded["script/lr"]) == (by_step([1, 2, 3]), by_step([1, 1, 1]))


def test_watch_leaves_nothing_behind_and_records_a_failure():
    before = (
        torch.autograd.backward,
        torch.amp.GradScaler.step,
        list(sys.meta_path),
        set(threading.enumerate()),
    )
    with pytest.raises(RuntimeError, match="mine"), tui_trainer.watch("loop"):
        update(model := net(), torch.optim.SGD(model.parameters(), 0.1))
        with tui_trainer.watch("inner"):
            raise RuntimeError("mine")
    assert (torch.autograd.backward, torch.amp.GradScaler.step, sys.meta_path) == before[:3]
    wait_for(lambda: set(threading.enumerate()) <= before[3])
    assert [path.name for path in Path("runs").iterdir()] == ["loop"]
    assert (status("runs/loop/001").state, status("runs/loop/001").reason) == ("failed", "RuntimeError: mine")
