"""Builds a config's data sets, takes validation shares and folds out of them, and makes their feeds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tui_trainer.config import Builder, Config
from tui_trainer.config.sections import EvalSet
from tui_trainer.engine.compute.hardware import has_streams, upload
from tui_trainer.engine.compute.seeding import Seeder, derive
from tui_trainer.engine.data.feed import Feed, LoaderOptions, Window
from tui_trainer.engine.data.indexed import IndexedFeed, Split, tensor_dataset
from tui_trainer.engine.data.stream import StreamFeed
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.engine.timing import RESTART, Timer
from tui_trainer.nested import digest


@dataclass
class Data:
    whole: Any  # `data.train` as it was built, before any share was taken out
    train: Feed
    val: dict[str, Feed]  # by the prefix of its figures: `val`, or `val/NAME`
    test: dict[str, Feed]
    collate: Callable[..., Any] | None = None  # `data.collate`, for whatever is not training
    upload_ahead: Callable[[Any], Any] | None = None  # if given, a step has the next one's batch ready
    _is_stale: bool = False
    _before_hook: object = None  # what decided the training order then
    _phase: str = "data"  # that the next step's wait counts towards: a restart is not the loader's fault

    def feeds(self) -> list[Feed]:
        return [self.train, *self.val.values(), *self.test.values()]

    def stateful(self) -> dict[str, Any]:
        """What may have a state, in the order of loading. A stream's is a part of its feed's."""
        sets = {"train": self.whole} | {name: feed.dataset for name, feed in (self.val | self.test).items()}
        own = {name: one for name, one in sets.items() if not is_stream(one) and not isinstance(one, Split)}
        return {f"data/{name}": dataset for name, dataset in own.items()} | {"feed": self.train}

    def can_fetch_ahead(self, *, may_change: bool) -> bool:
        """Not if that would move a state of the data's own, which a checkpoint would then save."""
        if isinstance(self.train, StreamFeed):
            return self.train.can_fetch_ahead(may_change=may_change)
        return bool(self.train.options.workers) or not hasattr(self.whole, "state_dict")

    def mark_changed(self, by: str) -> None:
        self._is_stale = True
        self._blame(by)

    def _blame(self, callback: str) -> None:
        if self.train.options.workers:
            self._phase = RESTART + callback

    def refresh(self) -> None:
        """Drops what was prefetched, if a data set has changed. Not within a step or an evaluation."""
        before, self._before_hook = self._before_hook, None
        if self._is_stale or (before is not None and before != _order_inputs(self.train)):
            self._is_stale = False
            for feed in self.feeds():
                feed.data_changed()

    def window(
        self, batches: int, *, cycle: bool, is_last: bool = False, timer: Timer | None = None
    ) -> Window:
        """The next step's."""
        if timer is not None:
            timer.enter(self._phase)
            self._phase = "data"
        self.refresh()
        upload = None if is_last else self.upload_ahead
        return Window(self.train, batches, upload, cycle=cycle, can_put_back=self._can_put_back, timer=timer)

    @cached_property
    def _can_put_back(self) -> bool:
        return self.can_fetch_ahead(may_change=False)

    def after_loading(self) -> None:
        """The training feed has just been put in its place, and the others' data sets may have changed."""
        self._is_stale, self._before_hook = False, None
        for feed in (self.val | self.test).values():
            feed.data_changed()

    def renew_workers(self, by: str) -> None:
        """Before a hook between epochs. A `DataLoader` would see its changes to a data set or sampler."""
        self._before_hook = self._before_hook or _order_inputs(self.train)
        for feed in self.feeds():
            if isinstance(feed, IndexedFeed):
                feed.close()
        if isinstance(self.train, IndexedFeed):
            self._blame(by)

    def close(self) -> None:
        for feed in self.feeds():
            feed.close()


@dataclass
class DataBuilder:
    config: Config
    builder: Builder
    seeder: Seeder
    device: torch.device
    ranks: Ranks
    warn: Callable[[str], None]

    def build(self) -> Data:
        data = self.config.settings.data
        whole = self._dataset(data.train, "data.train")
        val_sets = _evaluation_sets(data.val, "val")
        shares = {name: entry.dataset for name, entry in val_sets.items() if isinstance(entry.dataset, float)}
        train, taken = self._split(whole, shares)
        self.builder.provide("data.train", train)
        options = LoaderOptions(
            key="data.train",
            seed=self.seeder.seed,
            batch_size=data.batch_size,
            shuffle=data.shuffle,
            drop_last=data.drop_last,
            collate=self._callable(data.collate, "data.collate"),
            sampler=self._component(data.sampler, "data.sampler"),
            batch_sampler=self._component(data.batch_sampler, "data.batch_sampler"),
            workers=data.workers,
            pin_memory=bool(data.workers) and has_streams(self.device),
            device=None if self.device.type == "cpu" else self.device,
            rank=self.ranks.rank,
            ranks=self.ranks.size,
        )
        if self.config.settings.folds is not None:
            val_sets = {"val": EvalSet.model_construct(dataset=None)} | val_sets
        val, test = (
            {name: self._evaluation_feed(name, one, taken.get(name), options) for name, one in sets.items()}
            for sets in (val_sets, _evaluation_sets(data.test, "test"))
        )
        in_training = self._callable(data.train_collate, "data.train_collate")
        if in_training is not None and isinstance(train, DataLoader):
            raise self.config.error("data.train_collate", "a DataLoader keeps its own collate function")
        feed = self._feed(train, replace(options, collate=in_training or options.collate))
        return Data(whole, feed, val, test, options.collate)

    def _dataset(self, spec: Any, key: str) -> Any:
        dataset = self._component(spec, key)
        if not hasattr(dataset, "__iter__" if is_stream(dataset) else "__len__"):
            need = "a data set needs __len__ and __getitem__, or __iter__"
            raise self.config.error(key, f"{need}; {type(dataset).__name__} has neither")
        if self.config.settings.data.on_device:
            if (tensors := tensor_dataset(dataset)) is None:
                raise self.config.error("data.on_device", f"{key} is not a plain TensorDataset")
            tensors.tensors = tuple(upload(tensor, self.device, pin=False) for tensor in tensors.tensors)
        return dataset

    def _component(self, spec: Any, key: str) -> Any:
        self.seeder.reseed("build", key)
        return None if spec is None else self.builder.build(spec, key)

    def _callable(self, spec: Any, key: str) -> Any:
        return None if spec is None else self.builder.build_callable(spec, key)

    def _split(self, whole: Any, shares: dict[str, float]) -> tuple[Any, dict[str, Split]]:
        folds = self.config.settings.folds
        if not shares and folds is None:
            return whole, {}
        key = "data.val" if shares else "folds"
        if is_stream(whole):
            advice = "give data.val a data set of its own" if shares else "leave out folds"
            raise self.config.error(key, f"a stream cannot be split; {advice}")
        if folds is not None and isinstance(self.config.settings.data.val, EvalSet):
            raise self.config.error("data.val", "each fold is its own `val`; give further sets names")
        seed = self.config.settings.data.split_seed
        generator = torch.Generator().manual_seed(derive(self.seeder.seed if seed is None else seed, "split"))
        rest = torch.randperm(len(whole), generator=generator)
        parts = {}
        for name, share in shares.items():
            count = round(share * len(whole))
            parts[name], rest = rest[:count], rest[count:]
        if folds is not None:
            if len(rest) < folds.k:
                raise self.config.error("folds", f"{len(rest)} samples are too few for {folds.k} folds")
            pieces = list(rest.tensor_split(folds.k))
            parts["val"] = pieces.pop((folds.current or 1) - 1)
            rest = torch.cat(pieces)
        if not len(rest) or not all(len(part) for part in parts.values()):
            raise self.config.error(key, f"data.train has {len(whole)} samples, which leaves a part empty")
        taken = {name: Split(whole, part.sort().values.tolist()) for name, part in parts.items()}
        return Split(whole, rest.sort().values.tolist()), taken

    def _evaluation_feed(self, name: str, entry: EvalSet, dataset: Any, train: LoaderOptions) -> Feed:
        key, defaults = "data." + name.replace("/", ".", 1), self.config.settings.evaluation
        dataset = self._dataset(entry.dataset, key) if dataset is None else dataset
        self.builder.provide(key, dataset)
        options = replace(
            train,
            key=key,
            batch_size=entry.batch_size or defaults.batch_size or train.batch_size,
            shuffle=False,
            drop_last=False,
            repeat=True,
            max_batches=entry.max_batches or (defaults.max_batches if name.startswith("val") else None),
            collate=self._callable(entry.collate, f"{key}.collate") or train.collate,
            sampler=self._component(entry.sampler, f"{key}.sampler"),
            batch_sampler=None,
        )
        return self._feed(dataset, options)

    def _feed(self, dataset: Any, options: LoaderOptions) -> Feed:
        if is_stream(dataset) and (options.sampler is not None or options.batch_sampler is not None):
            raise self.config.error(options.key, "a stream has an order of its own, and takes no sampler")
        owner: Any = dataset if isinstance(dataset, DataLoader) else options
        samplers = (owner.sampler, getattr(owner.batch_sampler, "sampler", None))
        if options.ranks > 1 and any(isinstance(sampler, DistributedSampler) for sampler in samplers):
            reason = "the batches are dealt out to the ranks for you; leave out the DistributedSampler"
            raise self.config.error(options.key, reason)
        if not is_stream(dataset) and not len(dataset):
            raise self.config.error(options.key, "the data set is empty")
        feed = make_feed(dataset, options, self.warn, self.ranks.gather if options.ranks > 1 else None)
        if feed.batches_per_pass() == 0:
            cause = "smaller than one batch, and data.drop_last is set" if options.drop_last else "empty"
            raise self.config.error(options.key, f"the data set gives no batch: it is {cause}")
        return feed


def make_feed(dataset: Any, options: LoaderOptions, *more: Any) -> Feed:
    """With the arguments of `Feed`."""
    return (StreamFeed if is_stream(dataset) else IndexedFeed)(dataset, options, *more)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__getitem__")


def _order_inputs(feed: Feed) -> object:
    """The length, and the samplers' attributes. Asking a sampler again might itself change its next order."""
    if not (isinstance(feed, IndexedFeed) and feed.is_between_passes):
        return None
    options = feed.options
    samplers = (options.sampler, options.batch_sampler, getattr(options.batch_sampler, "sampler", None))
    values = (value for sampler in samplers for value in getattr(sampler, "__dict__", {}).values())
    return len(feed.dataset), [_fingerprint(value) for value in values]


def _fingerprint(value: Any) -> object:
    """Quick also for a list of millions, and blind to the inside of other objects."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return digest(value)
    try:
        return hash(tuple(value) if isinstance(value, list) else value)
    except TypeError:
        return id(value)


def _evaluation_sets(section: EvalSet | dict[str, EvalSet] | None, split: str) -> dict[str, EvalSet]:
    if isinstance(section, dict):
        return {f"{split}/{name}": entry for name, entry in section.items()}
    return {} if section is None else {split: section}
