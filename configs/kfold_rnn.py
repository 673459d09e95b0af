"""The network of kfold_rnn.yaml."""

from torch import nn


class RowReader(nn.Module):
    """Reads an image from top to bottom, and names the digit after each row."""

    def __init__(self, classes: int, width: int = 64) -> None:
        super().__init__()
        self.gru = nn.GRU(8, width, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, classes))

    def forward(self, images):
        states, _ = self.gru(images[:, 0])
        return self.head(states)  # samples x rows x classes
