"""Builds a config's data sets, takes validation shares and folds out of them, and makes their feeds."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tui_trainer.config import Builder, Config
from tui_trainer.config.schema import EvalSet
from tui_trainer.engine.compute.seeding import Seeder, derive
from tui_trainer.engine.data.feed import Feed, Gather, Loading
from tui_trainer.engine.data.fetch import Share, tensor_dataset
from tui_trainer.engine.data.indexed import IndexedFeed
from tui_trainer.engine.data.stream import StreamFeed
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.errors import Refusal


@dataclass
class Data:
    whole: Any  # `data.train` as it was built, before any share was taken out
    train: Feed
    val: dict[str, Feed]  # by the prefix of its figures: `val`, or `val/NAME`
    test: dict[str, Feed]
    _is_stale: bool = False

    def feeds(self) -> list[Feed]:
        return [self.train, *self.val.values(), *self.test.values()]

    def stateful(self) -> dict[str, Any]:
        """What may have a state, in the order of loading. A stream's is a part of its feed's."""
        sets = {"train": self.whole} | {name: feed.dataset for name, feed in (self.val | self.test).items()}
        own = {name: one for name, one in sets.items() if not is_stream(one) and not isinstance(one, Share)}
        return {f"data/{name}": dataset for name, dataset in own.items()} | {"feed": self.train}

    def mark_changed(self) -> None:
        self._is_stale = True

    def refresh(self) -> None:
        """Drops what was prefetched, if a data set has changed. Not within a step or an evaluation."""
        if self._is_stale:
            self._is_stale = False
            for feed in self.feeds():
                feed.data_changed()

    def after_loading(self) -> None:
        """The training feed has just been put in its place, and the others' data sets may have changed."""
        self._is_stale = False
        for feed in (self.val | self.test).values():
            feed.data_changed()

    def renew_workers(self) -> None:
        """Between epochs, where a `DataLoader` would fork anew and so see changes to its data set."""
        for feed in self.feeds():
            if isinstance(feed, IndexedFeed):
                feed.close()

    def close(self) -> None:
        for feed in self.feeds():
            feed.close()


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__getitem__")


def evaluation_sets(section: EvalSet | dict[str, EvalSet] | None, split: str) -> dict[str, EvalSet]:
    if isinstance(section, dict):
        return {f"{split}/{name}": entry for name, entry in section.items()}
    return {} if section is None else {split: section}


class DataBuilder:
    def __init__(
        self,
        config: Config,
        builder: Builder,
        seeder: Seeder,
        device: torch.device,
        ranks: Ranks,
        warn: Callable[[str], None],
    ) -> None:
        self._config, self._settings = config, config.settings
        self._builder, self._seeder, self._device, self._ranks, self._warn = (
            builder,
            seeder,
            device,
            ranks,
            warn,
        )

    def build(self) -> Data:
        data = self._settings.data
        whole = self._dataset(data.train, "data.train")
        val_sets = evaluation_sets(data.val, "val")
        shares = {name: entry.dataset for name, entry in val_sets.items() if isinstance(entry.dataset, float)}
        train, taken = self._split(whole, shares)
        self._builder.provide("data.train", train)
        loading = Loading(
            key="data.train",
            seed=self._seeder.seed,
            batch_size=data.batch_size,
            shuffle=data.shuffle,
            drop_last=data.drop_last,
            collate=self._callable(data.collate, "data.collate"),
            sampler=self._component(data.sampler, "data.sampler"),
            batch_sampler=self._component(data.batch_sampler, "data.batch_sampler"),
            workers=data.workers,
            pin_memory=self._device.type == "cuda",
            rank=self._ranks.rank,
            ranks=self._ranks.size,
        )
        if self._settings.folds is not None:
            fold = EvalSet.model_construct(dataset=None)
            val_sets = {"val": fold} | val_sets
        val, test = (
            {
                name: self._evaluation_feed(name, entry, taken.get(name), loading)
                for name, entry in sets.items()
            }
            for sets in (val_sets, evaluation_sets(data.test, "test"))
        )
        return Data(whole, self._feed(train, loading), val, test)

    def _dataset(self, spec: Any, key: str) -> Any:
        dataset = self._component(spec, key)
        if not hasattr(dataset, "__iter__" if is_stream(dataset) else "__len__"):
            kind = type(dataset).__name__
            raise self._config.error(
                key, f"a data set needs __len__ and __getitem__, or __iter__; {kind} has neither"
            )
        if self._settings.data.on_device:
            if (tensors := tensor_dataset(dataset)) is None:
                raise self._config.error("data.on_device", f"{key} is not a plain TensorDataset")
            tensors.tensors = tuple(tensor.to(self._device) for tensor in tensors.tensors)
        return dataset

    def _component(self, spec: Any, key: str) -> Any:
        self._seeder.reseed("build", key)
        return None if spec is None else self._builder.build(spec, key)

    def _callable(self, spec: Any, key: str) -> Any:
        return None if spec is None else self._builder.build_callable(spec, key)

    def _split(self, whole: Any, shares: dict[str, float]) -> tuple[Any, dict[str, Share]]:
        folds = self._settings.folds
        if not shares and folds is None:
            return whole, {}
        key = "data.val" if shares else "folds"
        if is_stream(whole):
            advice = (
                "give data.val a data set of its own"
                if shares
                else "leave out folds, or give a data set that can be indexed"
            )
            raise self._config.error(key, f"a stream cannot be split; {advice}")
        if folds is not None and isinstance(self._settings.data.val, EvalSet):
            raise self._config.error("data.val", "each fold is its own `val`; give further sets names")
        generator = torch.Generator().manual_seed(derive(self._seeder.seed, "split"))
        rest = torch.randperm(len(whole), generator=generator)
        parts = {}
        for name, share in shares.items():
            count = round(share * len(whole))
            parts[name], rest = rest[:count], rest[count:]
        if folds is not None:
            if len(rest) < folds.k:
                raise self._config.error("folds", f"{len(rest)} samples are too few for {folds.k} folds")
            pieces = list(rest.tensor_split(folds.k))
            parts["val"] = pieces.pop((folds.current or 1) - 1)
            rest = torch.cat(pieces)
        if not len(rest) or not all(len(part) for part in parts.values()):
            raise self._config.error(key, f"data.train has {len(whole)} samples, which leaves a part empty")
        taken = {name: Share(whole, part.sort().values.tolist()) for name, part in parts.items()}
        return Share(whole, rest.sort().values.tolist()), taken

    def _evaluation_feed(self, name: str, entry: EvalSet, dataset: Any, train: Loading) -> Feed:
        key, defaults = "data." + name.replace("/", ".", 1), self._settings.evaluation
        dataset = self._dataset(entry.dataset, key) if dataset is None else dataset
        self._builder.provide(key, dataset)
        loading = dataclasses.replace(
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
        return self._feed(dataset, loading)

    def _feed(self, dataset: Any, loading: Loading) -> Feed:
        if is_stream(dataset) and (loading.sampler is not None or loading.batch_sampler is not None):
            raise self._config.error(loading.key, "a stream has an order of its own, and takes no sampler")
        if loading.ranks > 1 and _has_distributed_sampler(
            dataset if isinstance(dataset, DataLoader) else loading
        ):
            raise self._config.error(
                loading.key,
                "the batches are dealt out to the ranks for you; leave out the DistributedSampler",
            )
        if not is_stream(dataset) and not len(dataset):
            raise self._config.error(loading.key, "the data set is empty")
        feed = make_feed(dataset, loading, self._warn, self._ranks.gather)
        if feed.batches_per_pass() == 0:
            cause = (
                "it is smaller than one batch, and data.drop_last is set"
                if loading.drop_last
                else "it is empty"
            )
            raise self._config.error(loading.key, f"the data set gives no batch: {cause}")
        return feed


def _has_distributed_sampler(owner: Any) -> bool:
    samplers = (owner.sampler, getattr(owner.batch_sampler, "sampler", None))
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def make_feed(
    dataset: Any, loading: Loading, warn: Callable[[str], None], gather: Gather | None = None
) -> Feed:
    return (
        StreamFeed(dataset, loading, warn, gather)
        if is_stream(dataset)
        else IndexedFeed(dataset, loading, gather)
    )


def preview(feed: Feed) -> Feed:
    """The same data set's first batch alone, without moving `feed`."""
    return feed.preview()


def first_batch(feed: Feed) -> Any:
    with contextlib.closing(feed.first_only()) as first:
        if (draw := first.draw()) is None:
            raise Refusal(f"{feed.loading.key}: the data set is empty")
        return draw.batch
