"""Digits scattered over pictures of unequal sizes, and the step for torchvision's detection models."""

import torch
from torch.nn.functional import interpolate


class Scenes:
    def __init__(self, digits, count: int):
        self.digits, self.count = digits, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int):
        generator = torch.Generator().manual_seed(index)

        def below(limit: int) -> int:
            return int(torch.randint(limit, (), generator=generator))

        picture, boxes, labels = torch.zeros(1, 64, 64 + 32 * below(2)), [], []
        for column in range(0, picture.shape[2], 32):
            digit, label = self.digits[below(len(self.digits))]
            side = 16 + below(16)
            left, top = column + below(32 - side), below(64 - side)
            picture[:, top : top + side, left : left + side] = interpolate(digit[None], side, mode="bilinear")
            boxes.append([left, top, left + side, top + side])
            labels.append(int(label) + 1)  # 0 is the background
        return picture, {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}


def as_lists(samples):
    pictures, targets = zip(*samples, strict=True)
    return list(pictures), list(targets)


def step(model, batch, context):
    """Such a model gives its losses in training, and its boxes in evaluation."""
    pictures, targets = batch
    if not context.training:
        return {"output": model(pictures), "target": targets}
    losses = model(pictures, targets)
    return {"loss": sum(losses.values()), **losses}
