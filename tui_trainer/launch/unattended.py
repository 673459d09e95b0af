"""What a launch does for a user who is not looking: its watchdog, and word of how it ended."""

import contextlib
import threading
from collections.abc import Callable, Sequence

from tui_trainer.launch.process import notify
from tui_trainer.launch.process.watchdog.handle import Watchdog
from tui_trainer.launch.process.watchdog.messages import Pulse
from tui_trainer.launch.resolve.claim import Claim
from tui_trainer.launch.sinks import require_package
from tui_trainer.run.events import Event, Stack, Stacks, StateChanged
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import Ending, stalled
from tui_trainer.run.read.sweep import is_sweep
from tui_trainer.run.status import STALL_ALERT
from tui_trainer.run.vitals import Note, Stall, Vitals, last_known
from tui_trainer.run.write.writer import RunWriter


class Unattended:
    def __init__(self, claim: Claim, writer: RunWriter, abandon: Callable[[Ending], None]) -> None:
        self.ranks = 1
        self.vitals = Vitals(writer.folder, writer.status().launch)
        self._claim, self._writer, self._abandon = claim, writer, abandon
        self._notify = claim.config.settings.notify
        self._watchdog: Watchdog | None = None
        self._is_stalled = False
        self._first_step: int | None = None

    def check_urls(self) -> None:
        """Now, and not in the night when the message is due. A group has done it for its members."""
        config = self._claim.config
        if self._notify.urls and self._claim.group is None:
            require_package(config, "notify.urls", "apprise", extra="notify")
            if (index := notify.first_unknown(self._notify.urls)) is not None:
                raise config.error(
                    "notify.urls", f"{self._notify.urls[index]} is no URL that Apprise can use"
                )

    def watch(self, *, judges: bool) -> None:
        """On the engine's thread."""
        events: list[str] = list(self._notify.events)
        group = self._claim.group
        if group is not None and (is_sweep(group) or is_sweep(RunFolder(group.path.parent))):
            events = [event for event in events if event == "stalled"]  # the sweep outlives a trial's death
        on_stall, earlier = self._on_stall if judges else None, self._writer.on_event
        try:
            watchdog = Watchdog(
                self.vitals, self._claim.config, 0, self._pulse, events=events, on_stall=on_stall
            )
        except OSError as error:
            self._writer.say(f"a stall will go unnoticed, as the watchdog cannot start: {error}", "warning")
            return

        def hear(event: Event) -> None:
            if isinstance(event, StateChanged) and event.exit_code is None:
                watchdog.pulse()
            earlier(event)

        self._watchdog, self._writer.on_event = watchdog, hear

    def explain(self, ending: Ending, vanished: Sequence[int]) -> Ending:
        """Adds what is known of a loader worker that crashed, and of the ranks that have `vanished`."""
        if ending.state != "failed":
            return ending
        if crashes := list(self.vitals.crashes(self.ranks)):
            (name, first), places = crashes[0], [stack for _, stack in crashes]
            note = self.vitals.note(vanished[0]) if vanished else None
            words = f"; {first.who} crashed with {name}{last_known(first, note or Note())}"
        elif vanished and (note := self.vitals.note(vanished[0])) and note.stack:
            words, places = last_known(note.stack, note), [note.stack]
        else:
            return ending
        redact = self._claim.config.redact
        places = [Stack(one.who, one.line and redact(one.line), [*map(redact, one.frames)]) for one in places]
        self._writer.emit(Stacks(stacks=places))
        return ending._replace(reason=ending.reason + words)

    def close(self) -> None:
        """Once the status has the ending."""
        if self._watchdog is not None:
            self._watchdog.close()
        self.vitals.clear()

    def tell_of_ending(self) -> None:
        """A group sends one message for all its members."""
        status = self._writer.status()
        if self._notify.urls and status.state in self._notify.events and self._claim.group is None:
            with contextlib.suppress(OSError):  # the run is over, and its exit code must stand
                notify.send(self._notify.urls, status.state, self._writer.folder, status).wait()

    def _pulse(self) -> Pulse:
        status = self._writer.status()
        if self._first_step is None and status.state != "starting":
            self._first_step = status.step
        has_stepped = self._first_step not in (None, status.step)
        return Pulse(ranks=self.ranks, state=status.state, has_stepped=has_stepped, beats=self._writer.beats)

    def _on_stall(self, stall: Stall | None) -> None:
        if stall is not None or self._is_stalled:
            self._is_stalled = stall is not None
            self._writer.alert(STALL_ALERT, f"stalled: {stall.text}" if stall else None)
            self._writer.emit(Stacks(stacks=stall.stacks if stall else [], stalled=self._is_stalled))
        if stall is not None and stall.quits:  # on a new thread, since ending waits for this one
            threading.Thread(target=self._abandon, args=(stalled(stall.text),), daemon=True).start()
