import copy

import pytest
import torch

from tests.support.parts import net, points
from tui_trainer.engine.optim.fused_adam import step_directly


def twins(kind, **options):
    model = net()
    for one in (model, copy.deepcopy(model)):
        groups = [{"params": one[0].parameters(), "weight_decay": 0.3}, {"params": one[4].parameters()}]
        yield one, kind(groups, lr=0.1, fused=True, **options)


def backward(model):
    model.zero_grad()
    model(points().tensors[0]).square().mean().backward()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True, "eps": 1e-3}])
def test_it_equals_the_optimizers_own_step_under_a_scheduler_that_moves_the_betas(kind, options):
    (model, optimizer), (twin, its_optimizer) = twins(kind, **options)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(one, 0.1, 10) for one in (optimizer, its_optimizer)]
    for step in range(6):
        for one in (model, twin):
            one[0].requires_grad_(step != 3)
            backward(one)
        assert step_directly(optimizer) == (step > 0)  # the first step makes the state
        if not step:
            optimizer.step()
        its_optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        optimizer.state_dict()["state"], its_optimizer.state_dict()["state"], rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "meddle",
    [
        lambda optimizer: optimizer.register_step_pre_hook(lambda *_: None),
        lambda optimizer: optimizer.register_step_post_hook(lambda *_: None),
        lambda optimizer: setattr(optimizer, "step", lambda: None),
        lambda optimizer: setattr(optimizer, "__class__", type("Mine", (torch.optim.Adam,), {})),
        lambda optimizer: optimizer.param_groups[1].update(amsgrad=True),
        lambda optimizer: optimizer.param_groups[1].update(fused=False),
    ],
)
def test_it_leaves_an_unusual_optimizer_alone(meddle):
    model, optimizer = next(twins(torch.optim.Adam))
    backward(model)
    optimizer.step()
    before = copy.deepcopy(model.state_dict())
    meddle(optimizer)
    assert not step_directly(optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
