"""Each trains a model for some steps with Adam, tracking loss and accuracy as its quick start does."""

import contextlib
import io
import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import tui_trainer
from benchmarks.jobs import BATCH_SIZE, DEVICE

SETTINGS = {"loss": "CrossEntropyLoss", "metrics": ["accuracy"], "optimizer": {"_target_": "Adam"}}


def floor(model: nn.Module, dataset: Any, steps: int) -> None:
    """No safety and no loader: one `index_select` a tensor, and fused Adam."""
    images, labels = dataset.tensors
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters(), fused=True)
    orders = (torch.randperm(len(labels)).split(BATCH_SIZE) for _ in itertools.count())
    batches = (
        (images.index_select(0, rows), labels.index_select(0, rows)) for order in orders for rows in order
    )
    _loop(model, optimizer, itertools.islice(batches, steps))


def plain(model: nn.Module, dataset: Any, steps: int) -> None:
    _loop(model, torch.optim.Adam(model.to(DEVICE).parameters()), _cycle(_loader(dataset), steps))


def _loop(model: nn.Module, optimizer: Any, batches: Iterable[Any], backward: Any = Tensor.backward) -> None:
    loss_sum = right = 0.0
    for images, labels in batches:
        images, labels = images.to(DEVICE), labels.to(DEVICE)
        optimizer.zero_grad()
        scores = model(images)
        loss = cross_entropy(scores, labels)
        backward(loss)
        optimizer.step()
        loss_sum += loss.item()
        right += (scores.argmax(1) == labels).sum().item()


def accelerate(model: nn.Module, dataset: Any, steps: int) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters()), _loader(dataset)
    )
    _loop(model, optimizer, _cycle(loader, steps), accelerator.backward)


def ignite(model: nn.Module, dataset: Any, steps: int) -> None:
    from ignite.engine import Events, create_supervised_trainer
    from ignite.metrics import Accuracy, Loss

    trainer = create_supervised_trainer(
        model.to(DEVICE),
        torch.optim.Adam(model.parameters()),
        cross_entropy,
        DEVICE,
        output_transform=lambda images, labels, scores, loss: (scores, labels),
    )
    Accuracy().attach(trainer, "accuracy")
    Loss(cross_entropy).attach(trainer, "loss")
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=steps), trainer.terminate)
    trainer.run(_loader(dataset), max_epochs=steps)


def lightning(model: nn.Module, dataset: Any, steps: int) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any, index: int) -> Tensor:
            scores = self.model(batch[0])
            loss = cross_entropy(scores, batch[1])
            self.log("loss", loss)
            self.log("accuracy", (scores.argmax(1) == batch[1]).float().mean())
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        lightning.Trainer(max_steps=steps, devices=1).fit(Module(), _loader(dataset))


def ours(model: nn.Module, dataset: Any, steps: int, **settings: Any) -> None:
    config = {"data": {"train": dataset, "batch_size": BATCH_SIZE}, "model": model, "train": {"steps": steps}}
    with contextlib.redirect_stdout(io.StringIO()):
        tui_trainer.fit(config | SETTINGS | settings, headless=True)


def _loader(dataset: Any) -> DataLoader[Any]:
    return DataLoader(dataset, batch_size=BATCH_SIZE, shuffle=True)


def _cycle(loader: Iterable[Any], steps: int) -> Iterator[Any]:
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)
