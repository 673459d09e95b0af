"""The followers, as rank 0 sees them."""

import threading
from collections.abc import Callable

from tui_trainer.launch.distributed.lifeline import Dismissal, Done, Failure, Lifeline, Order, Printed, Ready
from tui_trainer.run.events import RankReading
from tui_trainer.run.outcome import FAILED, Ending
from tui_trainer.run.placement import Placement


class Crew:
    def __init__(self, place: Placement, lines: dict[int, Lifeline], how_gone: Callable[[int], str]) -> None:
        """`how_gone` has words for a rank that vanished, such as "was killed by SIGKILL"."""
        self.place = place
        self.on_output: Callable[[str], None] = lambda _: None
        self.readings: dict[int, RankReading] = {}
        self.failures: dict[int, Failure] = {}  # in the order of arrival
        self._lines, self._how_gone = lines, how_gone
        self._reached: dict[int, Ready | Done] = {}
        self._dismissed = False
        self._changed = threading.Condition()
        self._threads = [
            threading.Thread(target=self._listen, args=item, name=f"rank {item[0]}", daemon=True)
            for item in lines.items()
        ]
        for thread in self._threads:
            thread.start()

    def order(self, order: Order) -> None:
        self._reached.clear()
        for line in self._lines.values():
            line.send(order)

    def wait_until(self, stage: Ready | Done, seconds: float) -> bool:
        """Whether all have reached it. A failure or a dismissal ends the wait."""

        def reached() -> bool:
            return all(self._reached.get(rank) == stage for rank in self._lines)

        with self._changed:
            self._changed.wait_for(lambda: reached() or self.is_broken, seconds)
            return reached()

    @property
    def is_broken(self) -> bool:
        return self._dismissed or bool(self.failures)

    def cause(self, seconds: float = 0.0) -> tuple[int, Failure] | None:
        """The first rank that failed by itself, if there is one within this time."""

        def first() -> tuple[int, Failure] | None:
            return next((item for item in self.failures.items() if not item[1].is_echo), None)

        with self._changed:
            return self._changed.wait_for(first, seconds)

    def dismiss(self, dismissal: Dismissal) -> None:
        with self._changed:
            if self._dismissed:
                return
            self._dismissed = True
            self._changed.notify_all()
        for line in self._lines.values():
            line.send(dismissal)

    def close(self, seconds: float) -> None:
        """After the dismissal. It hears the followers out, for this long each."""
        for thread, line in zip(self._threads, self._lines.values(), strict=True):
            thread.join(seconds)
            line.hang_up()
            thread.join()
            line.close()

    def _listen(self, rank: int, line: Lifeline) -> None:
        while (message := line.receive()) is not None:
            if isinstance(message, Printed):
                self.on_output("".join(f"[rank {rank}] {text}\n" for text in message.lines.splitlines()))
            elif isinstance(message, RankReading):
                self.readings[rank] = message
            else:
                self._note(rank, message)
        if not self._dismissed and rank not in self.failures:
            self._note(rank, Failure(Ending("failed", self._how_gone(rank), FAILED)))

    def _note(self, rank: int, message: Ready | Done | Failure) -> None:
        with self._changed:
            if isinstance(message, Failure):
                self.failures = self.failures | {rank: message}
            else:
                self._reached[rank] = message
            self._changed.notify_all()
