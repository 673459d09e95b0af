"""Pictures that callbacks log."""

import io
import zlib

import numpy as np
import PIL.Image
import pytest
import torch

from tui_trainer.engine.callbacks.images import as_rgb, store_image
from tui_trainer.run.folder import RunFolder

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


@pytest.mark.parametrize(
    "image",
    [
        PIXELS,
        PIXELS.astype(np.int64),
        PIXELS[::-1].copy()[::-1],
        PIL.Image.fromarray(PIXELS).convert("RGBA"),
        (torch.tensor(PIXELS).permute(2, 0, 1) / 255).requires_grad_(),
    ],
    ids=["bytes", "integers", "reversed", "pillow", "floats"],
)
def test_an_image_is_stored_and_previewed_pixel_for_pixel(tmp_path, image):
    event = store_image(RunFolder(tmp_path), "../val/my picture", 3, image)
    file = tmp_path / event.file
    assert file.parent == tmp_path / "images"
    assert np.array_equal(PIL.Image.open(io.BytesIO(file.read_bytes())), PIXELS)
    assert (event.width, event.height, zlib.decompress(event.preview)) == (7, 5, PIXELS.tobytes())


def test_a_large_preview_is_averaged_and_odd_values_are_clamped(tmp_path):
    stripes = torch.tensor([0.0, 0.8]).repeat(20, 192)
    event = store_image(RunFolder(tmp_path), "stripes", 1, stripes)
    assert (event.width, event.height, set(zlib.decompress(event.preview))) == (192, 10, {102})
    assert as_rgb([[torch.nan, -1.0, torch.inf]])[0].tolist() == [[0, 0, 255]]
    with pytest.raises(ValueError, match=r"not \[2, 5, 5\]"):
        as_rgb(torch.zeros(2, 5, 5))
