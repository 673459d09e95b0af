"""Writes what the model is given as pictures or sounds, augmentation and all."""

import io
import re
import wave
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tui_trainer.engine.callbacks.images import png_of
from tui_trainer.errors import refusing
from tui_trainer.nested import named_tensors
from tui_trainer.run import text
from tui_trainer.run.files import write_whole

_MOST_SAMPLES = 8
_SHORTEST_SIDE = 5  # so that channels, of which there are at most 4, are never taken for a side
_SHORTEST_SOUND = 1000
_USUAL_RATE = 16_000


def write_samples(batch: Any, directory: Path, sample_rate: int | None) -> list[str]:
    tensors = {
        re.sub(r"\W+", "-", path).strip("-")[:50]: tensor.detach().cpu()
        for path, tensor in named_tensors(batch)
        if tensor.layout is torch.strided and tensor.numel() and tensor.ndim and not tensor.is_complex()
    }
    labels = next(
        (one.tolist() for one in tensors.values() if one.ndim == 1 and not one.is_floating_point()), []
    )
    lines = []
    for key, tensor in tensors.items():
        if _is_pictures(tensor):
            ending, (files, remark) = "png", _pictures(tensor[:_MOST_SAMPLES])
        elif _is_sounds(tensor):
            ending, (files, remark) = "wav", _sounds(tensor[:_MOST_SAMPLES], int(sample_rate or _USUAL_RATE))
        else:
            continue
        stem = f"batch-{key}" if key else "batch"
        for index, data in enumerate(files):
            label = f"-label-{labels[index]}" if len(labels) == len(tensor) else ""
            _write(directory / f"{stem}-sample-{index}{label}.{ending}", data)
        lines.append(f"{text.plural(len(files), 'file')} as {directory / stem}-*.{ending}{remark}")
    return lines or ["none: no tensor of the batch is shaped like pictures or like sound"]


def _is_pictures(tensor: Tensor) -> bool:
    shape = list(tensor.shape[1:])
    if len(shape) == 3 and (shape[0] in (1, 3, 4) or shape[2] in (1, 3, 4)):
        del shape[0 if shape[0] in (1, 3, 4) else 2]
    return len(shape) == 2 and min(shape) >= _SHORTEST_SIDE


def _is_sounds(tensor: Tensor) -> bool:
    is_mono_or_stereo = tensor.ndim == 2 or (tensor.ndim == 3 and tensor.shape[1] <= 2)
    return is_mono_or_stereo and tensor.is_floating_point() and tensor.shape[-1] >= _SHORTEST_SOUND


def _pictures(pictures: Tensor) -> tuple[list[bytes], str]:
    """Normalised pictures and masks of class numbers would otherwise be clipped, or black."""
    values = pictures.float().nan_to_num(0, 0, 0)
    low, high = float(values.min()), float(values.max())
    if pictures.dtype is torch.uint8 or 0 <= low <= high <= 1:
        return [png_of(picture) for picture in pictures], ""
    stretched = (values - low) / (high - low or 1)
    return [png_of(picture) for picture in stretched], f", with {low:.3g} as black and {high:.3g} as white"


def _sounds(sounds: Tensor, rate: int) -> tuple[list[bytes], str]:
    values = sounds.float().nan_to_num(0, 0, 0)
    peak = max(1.0, float(values.abs().max()))
    files = []
    for sound in (values / peak * 32767).round().short():
        channels = torch.atleast_2d(sound)
        with wave.open(buffer := io.BytesIO(), "wb") as file:
            file.setparams((len(channels), 2, rate, 0, "NONE", ""))
            file.writeframes(channels.T.contiguous().numpy().tobytes())
        files.append(buffer.getvalue())
    return files, f", at {rate} Hz, turned down from a peak of {peak:.3g}" if peak > 1 else f", at {rate} Hz"


def _write(file: Path, data: bytes) -> None:
    with refusing(f"cannot write {file}"):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, data, durable=False)
