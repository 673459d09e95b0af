"""What bare `tui-trainer` shows: the demo, and the configs and runs around the working directory."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from textual.app import ComposeResult
from textual.dom import DOMNode

from tui_trainer import __version__
from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.dialogs import Dialog, Filter, Paragraph, Picker, Prompt, choices_line, confirm
from tui_trainer.dashboard.home import Entry, Glance, Home
from tui_trainer.dashboard.lines import Line, Span, as_yaml, gap, joined, muted, spread, tail, wrapped
from tui_trainer.dashboard.screens.bars import keys_line
from tui_trainer.dashboard.screens.base import HomeScreen
from tui_trainer.dashboard.session import Notices
from tui_trainer.dashboard.shortcuts import Shortcut, relabelled, shortcuts_in
from tui_trainer.dashboard.theme import STATE_ROLES
from tui_trainer.dashboard.widgets import Column, Panel, Row, Rows, Table
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.listing import COLUMNS, Listed, names_in
from tui_trainer.run.removal import Removal, notes_on_forks
from tui_trainer.run.tags import edit_tags

_REFRESH_SECONDS = 1.0
_MOST_COMPARED = 12


class StartScreen(HomeScreen):
    def __init__(
        self, home: Home, train: Callable[..., Awaitable[None]], attach: Callable[..., Awaitable[None]]
    ) -> None:
        """`train` takes a path, or None for the demo; `attach` a run's folder, and any to lay over it."""
        super().__init__()
        self.home, self._train, self._look_at = home, train, attach
        self.notices, self.table = Notices(), Table(self._rows, selects=True)
        self.table.cursor = home.cursor
        self._without_curve: dict[RunFolder, Listed] = {}  # of the rows that were drawn
        self._looked, self._wants_curves = asyncio.Event(), asyncio.Event()

    def compose(self) -> ComposeResult:
        yield Panel(self._header, id="title")
        yield self.table
        yield Panel(self._details, id="details")
        yield Panel(self._footer, id="footer")

    async def start(self) -> None:
        self.run_worker(self._follow())
        self.run_worker(self._draw_curves())

    async def _follow(self) -> None:
        await self._look(everywhere=True)
        while True:
            if await asyncio.to_thread(self.home.look_at_foreign):
                self._arrange()
            self._looked.set()
            self.redraw()
            await asyncio.sleep(_REFRESH_SECONDS)
            await self._look()

    async def _look(self, *, everywhere: bool = False) -> None:
        if await asyncio.to_thread(self.home.look, everywhere=everywhere) or everywhere:
            self._arrange()

    async def _draw_curves(self) -> None:
        while await self._wants_curves.wait():
            self._wants_curves.clear()
            runs, self._without_curve = self._without_curve, {}
            await asyncio.to_thread(self.home.glance_at, runs.values())
            self.table.redraw()

    def _arrange(self) -> None:
        """The cursor stays on its run when that moves, or the next key would act on another."""
        selected = self.table.selected
        self.home.arrange()
        places = (index for index, entry in enumerate(self.home.entries) if _is_same(entry, selected))
        self.table.cursor = next(places, self.table.cursor)
        self.redraw()

    # The drawing

    def _header(self, width: int, height: int) -> list[Line]:
        name = [Span(" tui-trainer ", "bold reverse accent"), muted(f" {__version__}")]
        here, home = Path.cwd(), Path(os.path.expanduser("~"))  # noqa: PTH111  # Path's may raise
        here = "~" / here.relative_to(home) if here.is_relative_to(home) else here
        return [spread(name, [Span(tail(str(here), width - 26), "muted"), gap()], width)]

    def _rows(self, width: int) -> Rows:
        home = self.home
        sorted_by = home.sort.removeprefix("-")
        own = "" if sorted_by in COLUMNS else tail(sorted_by, 16)
        columns = [
            *(Column(), Column("name", least=14), Column("state"), Column("done", True)),
            *(Column("step", True, 5), Column("best"), Column(need=4), Column(own, True, 1, 8)),
            *(Column("loss", need=2), Column("tags", need=3, least=8)),
        ]
        room = max(width - 50, 16) if width < 100 else 40
        return Rows(
            "Train, continue or compare",
            columns,
            home.entries,
            lambda entry: self._cells(entry, room, sorted_by if own else ""),
            "nothing matches",
            self._caption(),
        )

    def _caption(self) -> Line:
        home = self.home
        if not home.runs:
            note = "no configs or runs here" if self._looked.is_set() else "looking …"
            return [muted(note)] if home.entries == [None] else []
        count = text.plural(len(home.runs), "run")
        if home.filter:
            count = f"{sum(isinstance(entry, Listed) for entry in home.entries):,} of {count}"
        parts = [
            Span(f"{len(home.marked)} marked" if home.marked else "", "good"),
            Span(f"/{tail(home.filter, 15)}" if home.filter else "", "accent"),
            Span(f"by {tail(home.sort, 12)}" if home.sort else "", "accent"),
        ]
        return joined([*parts, muted(count)], gap(2))

    def _cells(self, entry: Entry, room: int, sorted_by: str) -> Row:
        if entry is None:
            return [Span("demo", "good"), "handwritten digits", *[""] * 8]
        if isinstance(entry, Path):
            return [Span("config", "accent"), tail(catalog.shown(entry), room), *[""] * 8]
        status, is_marked = entry.status, entry.folder in self.home.marked
        kind = "sweep" if entry.is_sweep else "run"
        first: Row = [
            Span(f"✓ {kind}", "bold good") if is_marked else Span(kind, "curve1"),
            tail(entry.shown, room),
            Span(status.shown_state, STATE_ROLES[status.shown_state]),
        ]
        if entry.folder.foreign:  # anything more would take reading all of it
            return [*first, "", "", "", muted("TensorBoard"), "", "", ""]
        if (glance := self.home.glances.get(entry.folder, Glance())).at is not entry:
            self._without_curve[entry.folder] = entry
            self._wants_curves.set()
        name, score = entry.score or ("", None)
        return [
            *first,
            glance.progress,
            f"{status.step:,}",
            "" if score is None else text.number(score),
            muted(tail(name, 20)),
            _spelled(entry, sorted_by) if sorted_by else "",
            Span(glance.curve, "curve0"),
            Span(tail(" ".join(entry.tags), 30), "curve2"),
        ]

    def _details(self, width: int, height: int) -> list[Line]:
        """What a narrow table leaves out of the selected run, and how its config differs from the others'."""
        if not isinstance(run := self.table.selected, Listed) or run.folder.foreign:
            return []
        name, score = run.score or ("", None)
        facts: Row = [
            Span(" ".join(run.tags), "curve2"),
            "" if score is None else f"{name} {text.number(score)}",
            f"step {run.status.step:,}",
            muted(run.status.reason or run.status.activity),
        ]
        differs = self.home.differences.get(run.folder, {})
        pairs = ([muted(f"{key}="), Span(as_yaml(value))] for key, value in differs.items() if key != "tags")
        return [[gap(), *joined(facts, gap(2))], [gap(), *joined(pairs, gap(2))]]

    def _footer(self, width: int, height: int) -> list[Line]:
        labels = {"enter": "train", "c": "", "space": "", "number_sign": "", "D": ""}
        if isinstance(entry := self.table.selected, Listed):
            labels = {"enter": "attach", "c": ""} if entry.status.live else {"enter": "look at it"}
            labels |= {"c": ""} if entry.status.watched or entry.is_sweep else {}
            labels |= {"c": "", "number_sign": "", "D": ""} if entry.folder.foreign else {}
            labels |= {"enter": "compare the marked", "space": "mark"} if self.home.marked else {}
        *own, leave = relabelled(shortcuts_in("start"), labels)
        on_list = shortcuts_in("runs") if self.home.runs else []
        notice = self.notices.line()
        if height == 1:
            return [notice or keys_line([*own, *on_list], width, [leave])]
        return [notice or keys_line(relabelled(on_list, labels), width), keys_line(own, width, [leave])]

    # The keys

    def scopes(self) -> dict[str, DOMNode]:
        return super().scopes() | {"start": self, "runs": self, "list": self.table, "screen": self}

    def sections(self) -> dict[str, list[Shortcut]]:
        return {"Start": shortcuts_in("start", "runs", "list")} | super().sections()

    async def carry_out(self, shortcut: Shortcut) -> None:
        if shortcut.scope in ("list", "runs"):  # the demo and quitting need not wait for a large folder
            await self._looked.wait()
            self.redraw()
        await super().carry_out(shortcut)

    async def action_choose(self) -> None:
        self.home.cursor = self.table.cursor
        if not isinstance(entry := self.table.selected, Listed):
            if self.home.entries:
                await self._train(entry)
        elif len(self.home.marked) > _MOST_COMPARED:
            self.notices.refuse(f"at most {_MOST_COMPARED} runs can be compared")
        else:
            await self._look_at(*self.home.marked or [entry.folder])

    async def action_continue(self) -> None:
        if isinstance(entry := self.table.selected, Listed):
            await self._train(entry.folder.path)

    def action_mark(self) -> None:
        if isinstance(entry := self.table.selected, Listed):
            marked = self.home.marked
            rest = [folder for folder in marked if folder != entry.folder]
            self.home.marked = rest if entry.folder in marked else [*rest, entry.folder]

    def action_clear(self) -> None:
        if self.home.filter:
            self._filter("")
        else:
            self.home.marked = []

    async def action_filter(self) -> None:
        self._filter(await Filter(self.home.filter, self._filter).ask() or "")

    def _filter(self, typed: str) -> None:
        if typed != self.home.filter:
            self.home.filter = typed
            self._arrange()

    async def action_sort(self) -> None:
        """Of the config's keys, those come first in which the runs differ."""
        home = self.home
        differing = {key.removesuffix("._target_") for keys in home.differences.values() for key in keys}
        metrics = {name for run in home.runs for name in run.status.metrics}

        def choices() -> dict[str, Row]:
            names = sorted(names_in(home.runs), key=lambda one: one not in {*COLUMNS, *metrics, *differing})
            rows: dict[str, Row] = {
                name: [name, muted("turn it round" if name == home.sort else "")] for name in names
            }
            return rows | {"": ["the live ones, then the newest", ""]}

        if (name := await Picker("Sort the runs by", [Column(), Column()], choices).ask()) is not None:
            home.sort = f"-{name}" if name and name == home.sort else name
            self._arrange()
            self.table.cursor = next(
                (at for at, one in enumerate(home.entries) if isinstance(one, Listed)), 0
            )

    def _meant(self) -> list[Listed]:
        """The marked runs, or else the selected one. Says why, if that is nothing that may be changed."""
        marked = [run for run in self.home.runs if run.folder in self.home.marked]
        runs = [run for run in marked or [self.table.selected] if isinstance(run, Listed)]
        if foreign := [run for run in runs if run.folder.foreign]:
            self.notices.refuse(f"{foreign[0].shown} holds TensorBoard's files, which are only read")
        elif not runs:
            self.notices.refuse("select a run first")
        return [] if foreign else runs

    async def action_tag(self) -> None:
        if not (runs := self._meant()):
            return

        def apply(typed: str) -> None:
            add = [word for word in typed.split() if not word.startswith("-")]
            remove = [word[1:] for word in typed.split() if word.startswith("-")]
            for run in runs:
                edit_tags(run.folder, add, [tag for tag in remove if tag in run.tags or len(runs) == 1])

        has = text.some_of(dict.fromkeys(tag for run in runs for tag in run.tags)) or "none"
        words = f"Words to add, and -WORD to take one off. Tags now: {has}"
        if await Prompt(f"Tag {_named(runs)}", words, apply).ask():
            await self._look(everywhere=True)

    async def action_delete(self) -> None:
        if not (runs := self._meant()):
            return
        try:
            for removal in await self._ask_to_delete(runs):
                self.notices.tell(said := await asyncio.to_thread(removal.carry_out))
                if removal.left:
                    await confirm("Not all of it was the run's", said)
        except Refusal as refusal:
            await confirm("That cannot be deleted", str(refusal))
        await self._look(everywhere=True)

    async def _ask_to_delete(self, runs: list[Listed]) -> list[Removal]:
        def plan(only_checkpoints: bool) -> list[Removal]:
            return [Removal(run.folder.path, only_checkpoints=only_checkpoints) for run in runs]

        whole, spare = await asyncio.to_thread(lambda: (plan(False), plan(True)))
        forks = await asyncio.to_thread(lambda: list(notes_on_forks(whole)))
        sizes = [text.size(sum(one.size for one in removals)) for removals in (whole, spare)]
        paragraphs = [
            f"{text.some_of([run.shown for run in runs])}: {sizes[0]}, which cannot be brought back.",
            f"The checkpoints but the best and the newest, pinned ones too, are {sizes[1]}.",
            *forks,
        ]

        def lines(width: int, _: int) -> list[Line]:
            rows = wrapped("\n".join(paragraphs), width)[: max(self.size.height - 8, 1)]
            keys = choices_line({"y": "delete", "c": "only those checkpoints", "escape": "cancel"})
            return [*wrapped(f"Delete {_named(runs)}?", width, "bold")[:2], *rows, [], keys]

        return await Dialog(Paragraph(lines), answers={"y": whole, "c": spare, "n": []}).ask() or []


def _is_same(entry: Entry, other: Entry) -> bool:
    if isinstance(entry, Listed):
        return isinstance(other, Listed) and entry.shown == other.shown
    return entry == other


def _named(runs: list[Listed]) -> str:
    return runs[0].shown if len(runs) == 1 else f"the {len(runs)} marked runs"


def _spelled(run: Listed, name: str) -> str:
    value = run.value(name)
    return text.spell(name, value) if value is None or name in run.status.metrics else as_yaml(value)
