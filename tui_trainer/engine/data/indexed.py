"""Batches from a data set that has a length and can be indexed."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from tui_trainer.engine.data import workers
from tui_trainer.engine.data.feed import Draw, Feed, Gather, Loading
from tui_trainer.engine.data.fetch import Fetcher
from tui_trainer.engine.data.order import Cursor, Order, Ticket
from tui_trainer.errors import Refusal


class IndexedFeed(Feed):
    def __init__(self, dataset: Any, loading: Loading, gather: Gather | None = None) -> None:
        super().__init__(dataset, loading, gather)
        self._order = Order(dataset, loading)
        self._fetcher = Fetcher(dataset, loading)
        self._cursor = self._order.begin(0)
        self._end = self._order.end(self._cursor)
        self._prefetched: workers.Batches | None = None
        self._issued: deque[Ticket] = deque()
        self._preview: Feed | None = None

    def batches_per_pass(self) -> int:
        return self._order.batches(self._cursor)

    @property
    def pass_is_over(self) -> bool:
        return self._cursor.offset >= self._end

    def _draw(self) -> Draw | None:
        if self._cursor.offset >= self._end:
            return None
        if self._gather and self._differs_by_rank(lambda: self._order.fingerprint(self._cursor)):
            raise Refusal(
                f"the sampler of {self.loading.key} gives an order that differs by rank. It must give the "
                "whole pass, the same on each rank, and the trainer deals that out"
            )
        if self.loading.workers and self._fetcher.suits_workers:
            if self._prefetched is None:
                self._prefetched = self._start_workers()
            (batch, size), ticket = next(self._prefetched), self._issued.popleft()
        else:
            ticket = self._order.ticket(self._cursor)
            batch, size = self._fetcher[ticket]
        self._cursor = ticket.after
        return Draw(batch, ticket.indices, ticket.padding, size)

    def first_only(self) -> Feed:
        return IndexedFeed(self.dataset, self.loading.of_first_batch())

    def preview(self) -> Feed:
        if self._preview is None or not self.loading.workers:  # starting a worker takes longer than a step
            self._preview = self.first_only()
        return self._preview

    def next_pass(self) -> None:
        if not self.pass_is_over:
            self.close()
        self._move_to(self._order.begin(self._cursor.passes + 1))

    def data_changed(self) -> None:
        self.close()
        if self._preview is not None:
            self._preview.data_changed()
        self._order.forget()
        self._fetcher = Fetcher(self.dataset, self.loading)
        if self._cursor.offset == 0:
            self._move_to(self._order.begin(self._cursor.passes))

    def state_dict(self) -> dict[str, Any]:
        return {**self._cursor._asdict(), "samples": len(self.dataset), **self._order.state_at(self._cursor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.data_changed()
        self._move_to(Cursor(state["passes"], state["offset"], state["length"]))
        self._order.load_state(self._cursor, state)

    def close(self) -> None:
        if self._prefetched is not None:
            self._prefetched.close()
        if self._preview is not None:
            self._preview.close()
        self._prefetched = None
        self._issued.clear()

    def _move_to(self, cursor: Cursor) -> None:
        self._cursor, self._end = cursor, self._order.end(cursor)
        self._order.forget(before=cursor.passes)

    def _start_workers(self) -> workers.Batches:
        """They last across passes, since the tickets never run out."""

        def tickets() -> Iterator[Ticket]:
            for ticket in self._order.tickets(self._cursor):
                self._issued.append(ticket)
                indices = ticket.indices
                yield ticket._replace(indices=indices.tolist()) if torch.is_tensor(indices) else ticket

        return workers.mapped(self._fetcher, tickets(), self.loading.workers, self.loading.pin_memory)
