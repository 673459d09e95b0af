"""What the tests of the techniques share."""

import copy
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.engine.plain import batches, sgd
from tests.support.training import assert_identical, train
from tui_trainer.errors import Refusal


def own(name, **arguments):
    return {"_target_": f"{Path(__file__).with_name('parts.py')}:{name}", **arguments}


def ours(name, **arguments):
    return {"_target_": name, **arguments}


def plain_steps(model, loss=None, optimizer=None, epochs=3, loader=None):
    """The loop that `plain_job` stands for. It yields the step's number after each update."""
    optimizer, step = optimizer or sgd(model), 0
    for _ in range(epochs):
        for inputs, labels in batches() if loader is None else loader:
            step += 1
            optimizer.zero_grad()
            value = cross_entropy(model(inputs), labels) if loss is None else loss(inputs, labels, step)
            value.backward()
            optimizer.step()
            yield step


def plain_loop(model, *arguments, **options):
    for _ in plain_steps(model, *arguments, **options):
        pass
    return model


def copied_weights(model):
    return copy.deepcopy(model.state_dict())


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def assert_resumes_exactly(config, *overrides, stops=(4, 6, 9)):
    """Left after each of these steps, or rewound, it equals an unbroken run. Returns that one."""
    whole = train(config, *overrides, run_dir="whole")
    for step in stops:
        assert train(config, *overrides, run_dir="broken", at={step: "quit"}, code=75).status.step == step
    broken = train(config, *overrides, run_dir="broken")
    assert_identical(whole, broken)
    assert_equal(whole.checkpoint()["models"], broken.checkpoint()["models"])
    return whole


def assert_rewinds_exactly(config, whole):
    rewound = train(config, run_dir="rewound", at={3: "save", 11: "rewind 3"})
    assert all(ok for _, ok, _ in rewound.answers())
    assert_identical(whole, rewound)


def refusal(config, *overrides):
    """The reason that a launch is refused with."""
    try:
        return train(config, *overrides, fresh=True, code=2).ending.reason
    except Refusal as error:
        return str(error)


def near(value):
    return pytest.approx(value, rel=1e-5, abs=1e-6)
