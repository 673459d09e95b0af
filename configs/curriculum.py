"""The task and the network of curriculum.yaml."""

import torch
from torch import nn
from torch.utils.data import Dataset


class SerialRecall(Dataset):
    """Random sequences, each its own target. The trainer seeds the draws, and sets `length`."""

    def __init__(self, samples: int, symbols: int = 8) -> None:
        self.samples, self.symbols = samples, symbols
        self.length = 1

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int):
        sequence = torch.randint(self.symbols, (self.length,))
        return sequence, sequence


class Recaller(nn.Module):
    """One GRU reads the whole sequence. Another, given only its last state, says the symbols in order."""

    def __init__(self, symbols: int, width: int = 96) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, 16)
        self.reader = nn.GRU(16, width, batch_first=True)
        self.speaker = nn.GRU(1, width, batch_first=True)
        self.head = nn.Linear(width, symbols)

    def forward(self, sequences):
        _, memory = self.reader(self.embedding(sequences))
        states, _ = self.speaker(memory.new_zeros(*sequences.shape, 1), memory)
        return self.head(states).transpose(1, 2)  # samples x symbols x time, as CrossEntropyLoss takes it
