"""The runner of a single run: its ranks, the engine and the sinks."""

import contextlib
import threading
from collections.abc import Sequence

from tui_trainer.launch.distributed.leader import Leader, find_peers
from tui_trainer.launch.failures import Failure
from tui_trainer.launch.resolve import replaying
from tui_trainer.launch.resolve.claim import Claim
from tui_trainer.launch.runner import Runner
from tui_trainer.launch.sinks import make_sinks, require_extras
from tui_trainer.run.outcome import Ending
from tui_trainer.run.write.writer import Listener
from tui_trainer.sinks.base import SinkThread


class TrainingRunner(Runner):
    def __init__(self, claim: Claim, listeners: Sequence[Listener], began: float) -> None:
        super().__init__(claim, listeners, began)
        self._leader: Leader | None = None  # with several ranks
        self._over = threading.Event()

    def _work(self) -> Ending | Failure:
        replaying.load_script(self.claim)
        if (followers := find_peers(self.config, self.writer)) is None:
            return self._train()
        followers.on_output = self.writer.write_output
        self._leader = Leader(followers, self.claim, self.writer, self.abandon)
        try:
            return self._train()
        except BaseException as error:
            own = Failure.of(error)
            return self._leader.blame(own) or own

    def abandon(self, ending: Ending) -> None:
        """Torchrun sends SIGTERM when another rank has failed, and that failure is the news."""
        self._close((self._leader and self._leader.blame(None)) or ending)

    def _clean_up(self, ending: Ending) -> None:
        self._over.set()
        if self._leader is not None:
            self._leader.close(ending)
        replaying.drop_script_if_played(self.claim, ending)

    def _train(self) -> Ending:
        from tui_trainer.engine.build import Setup  # torch takes seconds to load, so only now
        from tui_trainer.engine.parallel.ranks import Ranks
        from tui_trainer.engine.training import train

        with self._leader.ranks() if self._leader else contextlib.nullcontext(Ranks()) as ranks:
            require_extras(self.config)
            setup = Setup(self.config, self.builder, self.folder, self.writer, ranks, launched=self.began)
            return train(setup, self.claim.start, self._begin)

    def _begin(self) -> None:
        config, writer = self.config, self.writer
        sinks = make_sinks(config, self.builder, self.folder)
        self._accept()
        for name, sink in sinks.items():
            thread = SinkThread(name, sink, writer.alert)
            writer.listeners.append(thread.offer)
            writer.at_end.callback(thread.close)
        if config.settings.log.system:
            from tui_trainer.launch.process.system import watch_system

            arguments = (writer.folder, writer.emit, self._over)
            threading.Thread(target=watch_system, args=arguments, name="system", daemon=True).start()
