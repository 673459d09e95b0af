"""A text file as samples for a causal language model."""

from pathlib import Path
from pydoc_data.topics import topics

import torch

NO_LABEL = -100


def read_text(path: str | None) -> str:
    """Without a file, the reference that Python ships for `help()`."""
    if path is None:
        return "\n".join(topics.values())
    return Path(path).expanduser().read_text(encoding="utf-8-sig")


class Corpus:
    """The end of the text is held out: neighbouring blocks share too much for a random split."""

    def __init__(self, path: str | None, tokenizer, block_size: int = 128, val_share: float = 0.1):
        text = read_text(path)
        tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        held_out = round(len(tokens) * val_share)
        if min(held_out, len(tokens) - held_out) < 2:
            raise ValueError(f"{path} has {len(tokens)} tokens, too few to hold out a share of {val_share}")
        self.train = blocks(tokens[:-held_out], block_size)
        self.val = blocks(tokens[-held_out:], block_size)


def blocks(tokens: torch.Tensor, size: int) -> list[dict[str, torch.Tensor]]:
    """The last one is padded. The model shifts the labels itself."""

    def padded(values: torch.Tensor, filler: int) -> torch.Tensor:
        return torch.nn.functional.pad(values, (0, size - len(values)), value=filler)

    return [
        {
            "input_ids": padded(block, 0),
            "attention_mask": padded(torch.ones_like(block), 0),
            "labels": padded(block, NO_LABEL),
        }
        for block in tokens.split(size)
    ]
