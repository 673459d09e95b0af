"""The work of a launch that trains one run: its ranks, the engine and the sinks."""

import contextlib
import threading
from collections.abc import Callable

from tui_trainer.config import Builder
from tui_trainer.launch.distributed.leader import Leader, find_peers
from tui_trainer.launch.failures import Failure
from tui_trainer.launch.resolve import replaying
from tui_trainer.launch.resolve.request import Claim
from tui_trainer.launch.sinks import make_sinks, require_extras
from tui_trainer.run.outcome import Ending
from tui_trainer.run.write.writer import RunWriter
from tui_trainer.sinks.base import SinkThread


class Training:
    def __init__(
        self,
        claim: Claim,
        builder: Builder,
        writer: RunWriter,
        began: float,
        give_up: Callable[[Ending], None],
    ) -> None:
        """`give_up` is called if a rank has failed and the engine does not notice."""
        self._claim, self._builder, self._writer = claim, builder, writer
        self._began, self._give_up = began, give_up
        self._leader: Leader | None = None
        self._over = threading.Event()

    def run(self, accept: Callable[[], None]) -> Ending | Failure:
        replaying.take_up_script(self._claim)
        if (peers := find_peers(self._claim.config, self._writer)) is None:
            return self._train(accept)
        peers.on_output = self.write_output
        self._leader = Leader(peers, self._claim, self._writer, self._give_up)
        try:
            return self._train(accept)
        except BaseException as error:
            return self._leader.blame(own := Failure.of(error)) or own

    def write_output(self, lines: str) -> None:
        self._writer.write_output(lines)

    def abandon(self, ending: Ending) -> Ending | Failure:
        """Torchrun sends SIGTERM when another rank has failed, and that failure is the news."""
        return (self._leader and self._leader.blame(None)) or ending

    def close(self, ending: Ending) -> None:
        self._over.set()
        if self._leader is not None:
            self._leader.close(ending)
        replaying.drop_script_if_played(self._claim, ending)

    def _train(self, accept: Callable[[], None]) -> Ending:
        from tui_trainer.engine.build import Site  # torch takes seconds to load, so only now
        from tui_trainer.engine.parallel.ranks import Ranks
        from tui_trainer.engine.training import train

        config, builder, writer, began = self._claim.config, self._builder, self._writer, self._began
        with self._leader.ranks() if self._leader else contextlib.nullcontext(Ranks()) as ranks:
            require_extras(config)
            site = Site(
                config=config,
                builder=builder,
                folder=writer.folder,
                reporter=writer,
                ranks=ranks,
                launched=began,
            )
            return train(site, self._claim.origin, lambda: self._begin(accept))

    def _begin(self, accept: Callable[[], None]) -> None:
        config, writer = self._claim.config, self._writer
        sinks = make_sinks(config, self._builder, writer.folder)
        accept()
        for name, sink in sinks.items():
            thread = SinkThread(name, sink, writer.alert)
            writer.listeners.append(thread.offer)
            writer.at_end.callback(thread.close)
        if config.settings.log.system:
            from tui_trainer.launch.process.system import watch_system

            arguments = (writer.folder, writer.emit, self._over)
            threading.Thread(target=watch_system, args=arguments, name="system", daemon=True).start()
