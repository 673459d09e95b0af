import numpy as np
import pytest
import torch
from PIL import Image

from tests.callbacks.tools import assert_equal, ours, refusal
from tests.engine.turns.gans import Pair, gan_job
from tests.support.training import train
from tui_trainer.engine.compute.seeding import derive


def job(**arguments):
    samples = ours("NoiseSamples", generator="picture", shape=2, count=7, every_steps=5) | arguments
    callbacks = {"ema": ours("EMA", match="g.*", decay=0.5), "samples": samples}
    return gan_job(callbacks=callbacks, checkpoint={"every_steps": 5, "keep": None})


@pytest.mark.parametrize("weights", [None, "ema"])
def test_each_picture_is_that_steps_generator_on_the_same_noise_also_after_a_resume(weights):
    train(job(weights=weights), at={7: "quit"}, code=75)
    run = train(job(weights=weights))
    torch.manual_seed(derive(0, "callback", "samples", "setup", 0))
    noise, model = torch.randn(7, 2), Pair().eval()
    assert sorted(file.stem[-2:] for file in run.path.glob("images/*")) == ["00", "05", "10", "15"]
    for step in (0, 5, 10, 15):
        saved = run.checkpoint(step)
        model.load_state_dict(saved["models"]["ema"] if weights else saved["model"])
        levels = ((model.picture(noise).detach() + 1) / 2 * 255).clamp(0, 255).round()
        grid = np.array(Image.open(run.path / f"images/samples-{step:08d}.png"))[..., 0]
        assert grid.shape == (5, 11)  # two rows of four, with lines between
        cells = [
            grid[row : row + 2, column : column + 2].tolist() for row in (0, 3) for column in (0, 3, 6, 9)
        ]
        assert cells[:7] == levels.tolist()
    assert_equal(run.weights(), train(gan_job()).weights())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"shape": 3}, "picture failed on noise of the shape [7, 3]"),
        ({"generator": "painter"}, "no attribute 'painter'"),
        ({"generator": "g"}, "it must give NxHxW or NxCxHxW"),
        ({"weights": "average"}, "there is ema"),
        ({"value_range": [1, 0]}, "value_range must be"),
    ],
)
def test_a_mistake_is_refused_before_training(arguments, words):
    assert words in refusal(job(**arguments))
