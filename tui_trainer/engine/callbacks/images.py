"""Turns a tensor into a PNG file and a small preview for the dashboard."""

import re
import struct
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tui_trainer.run.events import Image
from tui_trainer.run.files import write_whole
from tui_trainer.run.folder import RunFolder

_PREVIEW_HEIGHT, _PREVIEW_WIDTH = 96, 192  # as a large terminal shows


def as_rgb(image: Any) -> Tensor:
    """3xHxW bytes, from HxW, CxHxW or HxWxC with 1, 3 or 4 channels, as floats in 0..1 or integers to 255."""
    pixels = image.detach().cpu() if isinstance(image, Tensor) else torch.from_numpy(np.array(image))
    shape = list(pixels.shape)
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    if pixels.ndim == 3 and pixels.shape[0] not in (1, 3, 4):
        pixels = pixels.permute(2, 0, 1)
    if pixels.ndim != 3 or pixels.shape[0] not in (1, 3, 4) or not pixels.numel():
        raise ValueError(f"an image must be HxW, CxHxW or HxWxC, not {shape}")
    levels = pixels.float() * (255 if pixels.is_floating_point() or pixels.dtype is torch.bool else 1)
    return levels[:3].nan_to_num(0).clamp(0, 255).round().byte().expand(3, -1, -1)


def png_of(image: Any) -> bytes:
    """Just enough PNG for an RGB picture, so that logging images needs no extra package."""
    pixels = as_rgb(image).permute(1, 2, 0).numpy()
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    chunks = ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b""))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks
    )


def store_image(folder: RunFolder, name: str, step: int, image: Any) -> Image:
    rgb = as_rgb(image)
    stem = re.sub(r"[^\w-]+", "_", name)[:50]
    file = f"images/{stem}-{step:08d}.png"
    (folder.path / "images").mkdir(exist_ok=True)
    write_whole(folder.path / file, png_of(rgb), durable=False)
    if (shrink := min(_PREVIEW_HEIGHT / rgb.shape[1], _PREVIEW_WIDTH / rgb.shape[2])) < 1:
        size = [max(1, round(side * shrink)) for side in rgb.shape[1:]]
        rgb = functional.interpolate(rgb[None].float(), size, mode="area")[0].round().byte()
    preview = zlib.compress(rgb.permute(1, 2, 0).numpy().tobytes())
    return Image(name=name, file=file, width=rgb.shape[2], height=rgb.shape[1], preview=preview)
