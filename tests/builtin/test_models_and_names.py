import pkgutil
from pathlib import Path

import pytest
import torch

from tui_trainer.builtin import SHORT_NAMES
from tui_trainer.builtin.models import MLP, ConvNet


def test_each_short_name_is_a_documented_class_that_hides_none_of_torch():
    manual = (Path(__file__).parents[2] / "docs" / "builtins.md").read_text()
    for name, target in SHORT_NAMES.items():
        assert isinstance(pkgutil.resolve_name(target), type)
        assert f"`{name}`" in manual
        assert not any(hasattr(home, name) for home in (torch.nn, torch.optim, torch.optim.lr_scheduler))


def test_an_mlp_is_linear_layers_with_relu_between():
    model, images = MLP(6, 2, hidden=4), torch.linspace(-1, 1, 18).reshape(3, 1, 2, 3)
    w1, b1, w2, b2 = model.parameters()
    torch.testing.assert_close(model(images), (images.flatten(1) @ w1.T + b1).relu() @ w2.T + b2)
    assert MLP(6, 2, dropout=0.5).state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("options", [{}, {"channels": 4, "hidden": [], "batch_norm": False}])
def test_a_conv_net_takes_images_of_odd_sizes(options):
    assert ConvNet([3, 9, 14], 7, **options)(torch.ones(2, 3, 9, 14)).shape == (2, 7)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: MLP(4, 2, hidden=[8, 0]), "hidden must be at least 1"),
        (lambda: MLP(4, 2, dropout=1), "below 1"),
        (lambda: ConvNet([8, 8], 2), "channels, height, width"),
        (lambda: ConvNet([1, 3, 8], 2), "too small"),
    ],
)
def test_wrong_sizes_are_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
