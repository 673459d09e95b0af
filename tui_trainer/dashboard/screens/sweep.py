"""A sweep's screen: its trials ranked by the goal, their curves, and the score against each swept key."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from textual.app import ComposeResult
from textual.dom import DOMNode

from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.chart.draw import draw_chart
from tui_trainer.dashboard.dialogs import confirm
from tui_trainer.dashboard.lines import (
    Line,
    Span,
    beside,
    crop,
    gap,
    joined,
    meter,
    muted,
    spread,
    tail,
    width_of,
)
from tui_trainer.dashboard.screens import bars
from tui_trainer.dashboard.screens.base import HomeScreen
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.shortcuts import Shortcut, relabelled, shortcuts_in
from tui_trainer.dashboard.theme import STATE_ROLES
from tui_trainer.dashboard.trials import BEST, Trials
from tui_trainer.dashboard.views.base import ink_of, set_height
from tui_trainer.dashboard.widgets import Column, Panel, Row, Rows, Table
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.ledger import SEED, in_words
from tui_trainer.run.read.sweep import Trial
from tui_trainer.run.text import duration, number

_TICK_SECONDS, _ENDED_SECONDS = 0.5, 2.0
_EAGER_SECONDS = 0.05  # between looks for the answer to a key
_SLICE_SECONDS = 0.04  # of reading, between chances for a key
_CHART_SECONDS = 1.25
_CURVES_WIDTH, _SCORES_WIDTH = 44, 30  # the least, where there is a choice


class SweepScreen(HomeScreen):
    def __init__(
        self, session: Session, trials: Trials, show: Callable[[RunFolder], Awaitable[None]]
    ) -> None:
        """`show` opens a trial's own dashboard."""
        super().__init__()
        self.session, self.notices, self.trials, self._show = session, session.notices, trials, show
        self.table = Table(self._rows, selects=True)
        self.table.cursor = trials.cursor
        self._banner = Panel(lambda *_: self._banner_lines(), id="banner")
        self._was_live = session.status.live
        self._is_stalled = session.status.stalled
        self._next_tick: asyncio.TimerHandle | None = None
        self._chart_lines: list[Line] = []
        self._look: object = None  # what the charts were last drawn with, for which numbers, and when
        self._drawn_for: object = None
        self._drawn_at = 0.0
        self._is_log = False

    def compose(self) -> ComposeResult:
        yield from (Panel(self._header, id="title"), self._banner, self.table)
        yield from (Panel(self._details, id="trial"), Panel(self._charts), Panel(self._footer, id="footer"))

    # The keys

    def scopes(self) -> dict[str, DOMNode]:
        return super().scopes() | {"sweep": self, "list": self.table, "screen": self}

    def sections(self) -> dict[str, list[Shortcut]]:
        return {"The sweep": [*self.session.offered("sweep"), *shortcuts_in("list")]} | super().sections()

    async def carry_out(self, shortcut: Shortcut) -> None:
        if not shortcut.command or self.session.allows(shortcut.command):
            await super().carry_out(shortcut)

    async def action_look(self) -> None:
        if (trial := self.table.selected) is None:
            return
        if trial.folder.holds_run():
            self.trials.cursor = self.table.cursor
            await self._show(trial.folder)
        else:
            self.notices.refuse(f"trial {trial.number} has not begun")

    async def action_drop(self) -> None:
        if (trial := self.table.selected) is None:
            return
        text = f"{in_words(trial.values)}\nIt ends here and is not ranked. The others go on."
        if trial.is_over:
            self.notices.refuse(f"trial {trial.number} is over: its state is {trial.state}")
        elif await confirm(f"Drop trial {trial.number}?", text, "drop"):
            self.session.send("drop", str(trial.number))

    async def action_stop(self) -> None:
        text = "The running trials are saved, and it counts as finished, with the ranking so far."
        if await confirm("Stop the sweep?", text, "stop"):
            self.session.send("stop")

    def action_pause(self) -> None:
        self.session.toggle_pause()

    def action_save(self) -> None:
        self.session.send("save")

    async def action_quit(self) -> None:
        text = "The running trials are saved, and the same command goes on with the sweep."
        if not self.session.has_work_to_save or await confirm("Save and quit?", text, "quit"):
            await self.app.run_action("leave")

    async def action_back(self) -> None:
        if not self.session.trains_here:
            await self.app.run_action("back")

    def action_key(self, offset: int) -> None:
        self.trials.first_key += offset

    def action_log_scale(self) -> None:
        self.trials.log = not self._is_log

    # The drawing

    def redraw(self) -> None:
        """Looks at the sweep, draws what has changed, and sets the time for the next look."""
        self.session.poll()
        self._poll_trials()
        was_stalled, self._is_stalled = self._is_stalled, self.session.status.stalled
        if (self._was_live and not self.session.status.live) or (self._is_stalled and not was_stalled):
            self.app.bell()
        self._was_live = self.session.status.live
        behind = self.trials.read(self.table.selected, _SLICE_SECONDS)
        set_height(self._banner, len(self._banner_lines()))
        super().redraw()
        if self._next_tick is not None:
            self._next_tick.cancel()
        usual = _TICK_SECONDS if self._was_live else _ENDED_SECONDS
        pause = 0.001 if behind else _EAGER_SECONDS if self.notices.eager else usual
        self._next_tick = asyncio.get_running_loop().call_later(pause, self.call_later, self.redraw)

    def _poll_trials(self) -> None:
        """The cursor stays on its trial when the ranking changes, or the next key would act on another."""
        selected = self.table.selected
        try:
            self.trials.poll()
            self.session.problems.pop("trials", None)
        except Refusal as refusal:
            self.session.problems["trials"] = str(refusal)
        places = (
            at for at, trial in enumerate(self.trials.ranked) if selected and trial.number == selected.number
        )
        self.table.cursor = next(places, self.table.cursor)

    def _header(self, width: int, height: int) -> list[Line]:
        status, sweep = self.session.status, self.trials.sweep
        role, share = STATE_ROLES[status.shown_state], catalog.share_of_sweep(sweep)
        left = [
            Span(f" {status.shown_state} ", f"bold reverse {role}"),
            gap(),
            Span(tail(self.session.label, width // 4), "bold"),
        ]
        left.append(muted(" read-only" if self.session.link.read_only else ""))
        count = [
            Span(f"{sum(trial.is_over for trial in sweep.trials):,}"),
            muted(f"/{sweep.total:,} trials · "),
        ]
        right = [*count, Span(duration(status.seconds)), muted(" trained"), gap()]
        if (bar := width - width_of(left) - width_of(right) - 9) >= 4:
            left += [gap(2), *meter(share, bar, role), Span(f" {int(share * 100):3d}%", "bold")]
        return [spread(left, right, width)]

    def _banner_lines(self) -> list[Line]:
        return bars.banner_lines(
            self.session, self.size.width, max(self.size.height // 6, 2), has_views=False
        )

    def _rows(self, width: int) -> Rows:
        sweep, keys = self.trials.sweep, self.trials.keys
        ends = [key.rpartition(".")[2] for key in keys]
        is_roomy = width - 55 >= sum(len(key) + 2 for key in keys)
        titles = [
            key if is_roomy or ends.count(end) > 1 else end for key, end in zip(keys, ends, strict=True)
        ]
        columns = [
            *(Column(), Column("trial", True), Column("state"), Column("done", True)),
            Column(tail(sweep.goal.name if sweep.goal else "score", 16), True),
            Column("mean of seeds" if SEED in keys else "", need=1),
            *(Column(tail(title, 24), need=2 + index, least=7) for index, title in enumerate(titles)),
        ]
        tally = crop([muted(sweep.tally.partition(": ")[2])], width - 14)
        return Rows("Ranking", columns, self.trials.ranked, self._cells, "no trial yet", tally, airy=1)

    def _cells(self, trial: Trial) -> Row:
        is_best, setting = trial == self.trials.best, self.trials.settings.get(trial.number)
        mean: Line = []
        if setting is not None and SEED in self.trials.keys:
            mean = [Span(number(setting.mean)), muted("" if setting.std is None else f" ±{setting.std:.2g}")]
        return [
            Span("★" if is_best else " ", BEST),
            str(trial.number),
            Span(trial.shown_state, STATE_ROLES[trial.shown_state]),
            catalog.progress(trial.step, trial.total_steps),
            Span("" if trial.score is None else number(trial.score), f"bold {BEST}" if is_best else ""),
            mean,
            *(trial.values.get(key, "") for key in self.trials.keys),
        ]

    def _details(self, width: int, height: int) -> list[Line]:
        """Why the selected trial ended comes first if that went wrong, and else all its values do."""
        if (trial := self.table.selected) is None:
            return []
        parts = [Span(in_words(trial.values)), muted(trial.cause)]
        if trial.state in ("failed", "diverged"):
            parts = [Span(trial.cause, "bad"), parts[0]]
        return [[gap(), *joined([Span(f"trial {trial.number}", "bold"), *parts], gap(2))]]

    def _keys_in_sight(self, width: int) -> list[str]:
        keys, room = self.trials.keys, max((width - _CURVES_WIDTH) // _SCORES_WIDTH, 1)
        first = self.trials.first_key if len(keys) > room else 0
        return [keys[(first + index) % len(keys)] for index in range(min(room, len(keys)))]

    def _charts(self, width: int, height: int) -> list[Line]:
        """A key's effect is drawn at once, and new numbers only now and then."""
        trials, selected, keys, now = (
            self.trials,
            self.table.selected,
            self._keys_in_sight(width),
            time.monotonic(),
        )
        picked = [trial and trial.number for trial in (selected, trials.best)]
        look, numbers = (width, height, keys, trials.log, picked), trials.revision
        if look != self._look or (numbers != self._drawn_for and now - self._drawn_at > _CHART_SECONDS):
            self._look, self._drawn_for, self._drawn_at = look, numbers, now
            curves = trials.curves(selected)
            self._is_log, each = (
                curves.log,
                min(width * 9 // 20, (width - _CURVES_WIDTH) // max(len(keys), 1)),
            )
            each = max(each, min(_SCORES_WIDTH, width * 9 // 20))
            log = curves.log and trials.sweep.goal is not None and curves.title == trials.sweep.goal.name
            charts = [(curves, width - each * len(keys))]
            charts += [(trials.scores_against(key, selected, each, log=log), each) for key in keys]
            self._chart_lines = beside(
                [draw_chart(one, size, height, ink_of(self)).lines for one, size in charts]
            )
        return self._chart_lines

    def _footer(self, width: int, height: int) -> list[Line]:
        session = self.session
        turn = "other keys" if len(self._keys_in_sight(width)) < len(self.trials.keys) else ""
        rows = relabelled(session.offered("sweep"), bars.run_labels(session) | {"left": turn, "right": turn})
        leave = [row for row in rows if row.call == "quit"]
        looking = [row for row in rows if row.call.startswith(("key", "log_scale"))]
        steering = [row for row in rows if row not in (*leave, *looking)]
        if height == 1:
            return [self.notices.line() or bars.keys_line([*steering, *looking], width, leave)]
        return [self.notices.line() or bars.keys_line(looking, width), bars.keys_line(steering, width, leave)]
