"""A small GPT on characters, in the style of nanoGPT: it has its own loss and makes its own optimizer."""

import math

import torch
from language_model import read_text
from torch import Tensor, nn
from torch.nn import functional as F


class Characters:
    """A text, as its own tokenizer and as two data sets. Its last tenth is held out."""

    def __init__(self, path: str | None, block_size: int):
        text = read_text(path)
        self.alphabet = sorted(set(text))
        self.vocab_size = len(self.alphabet)
        self._codes = {character: code for code, character in enumerate(self.alphabet)}
        tokens = torch.tensor(self.encode(text))
        held_out = len(tokens) // 10
        if held_out <= block_size:
            raise ValueError(f"{path} is too short: a tenth of it must be over {block_size} characters")
        self.train = windows(tokens[:-held_out], block_size, stride=1)
        self.val = windows(tokens[-held_out:], block_size, stride=block_size)

    def encode(self, text: str) -> list[int]:
        return [self._codes[character] for character in text if character in self._codes]

    def decode(self, codes: list[int]) -> str:
        return "".join(self.alphabet[code] for code in codes)


def windows(tokens: Tensor, size: int, stride: int) -> torch.utils.data.TensorDataset:
    """Views of the text, each with the same one a token further on."""
    rows = tokens.unfold(0, size + 1, stride)
    return torch.utils.data.TensorDataset(rows[:, :-1], rows[:, 1:])


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float):
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.attention_out(attended))
        return x + self.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, block_size: int, layers: int, heads: int, width: int, dropout: float):
        super().__init__()
        self.block_size = block_size
        self.tokens, self.places = nn.Embedding(vocab_size, width), nn.Embedding(block_size, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:  # what is added to the residual stream starts smaller, the deeper it is
                nn.init.normal_(parameter, std=0.02 / (math.sqrt(2 * layers) if "_out" in name else 1))

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        x = self.tokens(idx) + self.places.weight[: idx.shape[1]]
        logits = self.head(self.norm(self.blocks(x)))
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def configure_optimizers(self, lr: float, weight_decay: float, betas: list[float]) -> torch.optim.AdamW:
        """Only matrices decay."""
        groups = [
            {"params": [one for one in self.parameters() if one.ndim > 1], "weight_decay": weight_decay},
            {"params": [one for one in self.parameters() if one.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=lr, betas=tuple(betas), fused=True)

    @torch.no_grad()
    def generate(self, idx: Tensor, max_new_tokens: int, temperature: float = 1.0) -> Tensor:
        for _ in range(max_new_tokens):
            logits, _ = self(idx[:, -self.block_size :])
            chances = (logits[:, -1] / temperature).softmax(-1)
            idx = torch.cat([idx, torch.multinomial(chances, 1)], dim=1)
        return idx


def step(model: GPT, batch: tuple[Tensor, Tensor], context) -> dict:
    inputs, targets = batch
    logits, loss = model(inputs, targets)
    return {"loss": loss, "count": targets.numel(), "output": logits, "target": targets}
