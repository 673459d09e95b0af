"""The UCI handwritten digits, which ship in the package. See digits.CREDIT.txt."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from tui_trainer.builtin.arguments import one_of

FILE = Path(__file__).with_name("digits.csv.gz")
WHITE = 16
TEST_EVERY = 5


class Digits(TensorDataset):
    """1,797 images of 1x8x8. Every fifth image of each digit is in the test split."""

    num_classes = 10

    def __init__(self, split: str = "train") -> None:
        self.split = one_of("split", split, "train", "test")
        rows = torch.from_numpy(np.loadtxt(FILE, np.int64, delimiter=","))
        in_test = torch.zeros(len(rows), dtype=torch.bool)
        for digit in range(self.num_classes):
            members = (rows[:, -1] == digit).nonzero().flatten()
            in_test[members[TEST_EVERY - 1 :: TEST_EVERY]] = True
        rows = rows[in_test if split == "test" else ~in_test]
        super().__init__(rows[:, :-1].reshape(-1, 1, 8, 8).float() / WHITE, rows[:, -1].contiguous())
