"""Batches from a data set that has a length and can be indexed."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from tui_trainer.engine.data import workers
from tui_trainer.engine.data.feed import Draw, Feed, Loading
from tui_trainer.engine.data.fetch import Fetcher
from tui_trainer.engine.data.order import Cursor, Order, Ticket


class IndexedFeed(Feed):
    def __init__(self, dataset: Any, loading: Loading) -> None:
        super().__init__(dataset, loading)
        self._order = Order(dataset, loading)
        self._fetcher = Fetcher(dataset, loading)
        self._cursor = self._order.begin(0)
        self._end = self._order.end(self._cursor)
        self._prefetched: Iterator[Any] | None = None
        self._issued: deque[Ticket] = deque()

    def batches_per_pass(self) -> int:
        return self._order.batches(self._cursor)

    @property
    def pass_is_over(self) -> bool:
        return self._cursor.offset >= self._end

    def draw(self) -> Draw | None:
        if self._cursor.offset >= self._end:
            return None
        if self.loading.workers and not self._fetcher.takes_whole_batches:
            if self._prefetched is None:
                self._prefetched = self._start_workers()
            batch, ticket = next(self._prefetched), self._issued.popleft()
        else:
            ticket = self._order.ticket(self._cursor)
            batch = self._fetcher[ticket]
        self._cursor = ticket.after
        return Draw(batch, ticket.indices, ticket.padding)

    def next_pass(self) -> None:
        if not self.pass_is_over:
            self.close()
        self._move_to(self._order.begin(self._cursor.passes + 1))

    def data_changed(self) -> None:
        self.close()
        self._order.forget()
        self._fetcher = Fetcher(self.dataset, self.loading)
        if self._cursor.offset == 0:
            self._move_to(self._order.begin(self._cursor.passes))

    def state_dict(self) -> dict[str, Any]:
        return {**self._cursor._asdict(), "samples": len(self.dataset)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.data_changed()
        self._move_to(Cursor(state["passes"], state["offset"], state["length"]))

    def close(self) -> None:
        workers.stop(self._prefetched)
        self._prefetched = None
        self._issued.clear()

    def _move_to(self, cursor: Cursor) -> None:
        self._cursor, self._end = cursor, self._order.end(cursor)

    def _start_workers(self) -> Iterator[Any]:
        """They last across passes, since the tickets never run out."""

        def tickets() -> Iterator[Ticket]:
            for ticket in self._order.tickets(self._cursor):
                self._issued.append(ticket)
                indices = ticket.indices
                yield ticket._replace(indices=indices.tolist()) if torch.is_tensor(indices) else ticket

        loader = DataLoader(
            self._fetcher,
            batch_size=None,
            sampler=tickets(),
            collate_fn=_as_it_is,
            num_workers=self.loading.workers,
            pin_memory=self.loading.pin_memory,
            worker_init_fn=workers.prepare_worker,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        return workers.start(loader)


def _as_it_is(batch: Any) -> Any:
    return batch
