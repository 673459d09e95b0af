"""A small curve of a run's training loss, from a few places in its journal, however long that is."""

import contextlib
import math

from tui_trainer.errors import Refusal
from tui_trainer.run.events import Scalars
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader

_BARS = "▁▂▃▄▅▆▇"
_WIDTH = 10
_PLACES = 30
_BYTES_A_PLACE = 1 << 13


def small_curve(folder: RunFolder) -> str:
    """On a log scale if it can be. A part with no finite value is a cross."""
    losses = []
    with contextlib.suppress(Refusal, OSError):
        losses = _sampled_losses(folder)
    width = min(len(losses), _WIDTH)
    parts = (
        losses[index * len(losses) // width : (index + 1) * len(losses) // width] for index in range(width)
    )
    means = [sum(part) / len(part) for part in parts]
    if all(mean > 0 for mean in means if math.isfinite(mean)):
        means = [math.log(mean) if math.isfinite(mean) else mean for mean in means]
    finite = [mean for mean in means if math.isfinite(mean)]
    low, high = min(finite, default=0), max(finite, default=0)
    shares = ((mean - low) / (high - low or 1) for mean in means)
    return "".join(
        _BARS[round(share * (len(_BARS) - 1))] if math.isfinite(share) else "✗" for share in shares
    )


def _sampled_losses(folder: RunFolder) -> list[float]:
    size, blocks = folder.journal.stat().st_size, list[Scalars]()
    reader = JournalReader(folder.journal, [Scalars])
    for place in range(_PLACES):
        reader.offset = max(reader.offset, size * place // _PLACES)  # half a line is passed over
        for block in reader.read(_BYTES_A_PLACE):
            if isinstance(block, Scalars):
                while blocks and blocks[-1].step >= block.first_step:  # a rewind has undone it
                    blocks.pop()
                blocks.append(block)
    return [loss for block in blocks for loss in block.columns.get("train/loss", ()) if loss is not None]
