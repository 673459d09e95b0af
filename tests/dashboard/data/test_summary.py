import math
import random
import shutil
from collections import deque
from pathlib import Path

import msgspec
import numpy as np
import pytest

import tui_trainer
from tests.dashboard.fakes import FakeRun, dashboard, eventful_run, piloted
from tui_trainer.dashboard.data import history as history_module
from tui_trainer.dashboard.data import series
from tui_trainer.dashboard.data.detail import nearest_value
from tui_trainer.dashboard.data.facts import Facts
from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.data.series import TOTAL, Series
from tui_trainer.dashboard.data.summary import read_summary, write_summary
from tui_trainer.dashboard.shortcuts import VIEWS
from tui_trainer.run import events
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import Lineage
from tui_trainer.run.read.reader import FolderReader

OF_THE_READING = {"revision", "line", "summary_holds", "_run", "_reader", "_unfolded"}
PLACES_IN_THE_JOURNAL = {"_chunks", "rounds", "images"}  # they depend on where each read began
UNKNOWN_SPEED = {"samples_per_second": None, "tokens_per_second": None}


def read(folder):
    history = History(FolderReader(folder))
    if history.summary_holds:
        history.summary_holds.result()
    history.read(math.inf)
    return history


def summarize(folder):
    write_summary(folder, read(folder).summary())


def from_the_journal_alone(folder):
    copy = RunFolder(folder.path.with_name("copy"))
    copy.path.mkdir(exist_ok=True)
    shutil.copy(folder.journal, copy.journal)
    return read(copy)


def state(value, leave_out=OF_THE_READING):
    """Every attribute, so that a new one which the summary lacks is noticed. Sums are up to rounding."""
    match value:
        case History() | Facts() | Lineage():
            return state({name: part for name, part in vars(value).items() if name not in leave_out})
        case Series():
            return value.stride, state(value.buckets)
        case np.ndarray():
            return repr(np.delete(value, TOTAL, 0).tolist()), value[TOTAL].astype(np.float32).tolist()
        case dict():
            return type(value), [(key, state(part)) for key, part in value.items()]
        case list() | deque():
            return type(value), getattr(value, "maxlen", None), [state(part) for part in value]
    return value if isinstance(value, set) else repr(value)


def assert_shows_the_journal(folder):
    history, whole = read(folder), from_the_journal_alone(folder)
    leave_out = OF_THE_READING | PLACES_IN_THE_JOURNAL
    assert state(history, leave_out) == state(whole, leave_out)
    assert [*history.reread(0, math.inf)] == [*whole.reread(0, math.inf)]
    assert [*map(history.samples, history.rounds)] == [*map(whole.samples, whole.rounds)]
    assert [[*map(history.image, listed)] for listed in history.images.values()] == [
        [*map(whole.image, listed)] for listed in whole.images.values()
    ]
    return history


def test_a_summary_holds_all_of_a_history(tmp_path):
    run = eventful_run(tmp_path / "run").log({"train/loss": [math.nan, math.inf, None]})
    run.emit(events.Scored(epoch=1, values={}, seconds=1.0, best=False, **UNKNOWN_SPEED)).evaluate({"a": 1.0})
    whole = read(run.folder)
    write_summary(run.folder, whole.summary())
    restored = read(run.folder)
    assert restored.summary_holds.result()
    assert state(restored) == state(whole)


@pytest.mark.parametrize("seed", range(3))
def test_going_on_from_any_summary_gives_what_the_whole_journal_does(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(series, "CAPACITY", 16)  # so that buckets span the cuts
    monkeypatch.setattr(history_module, "_CHUNK_BYTES", 1 << 14)
    chance, run = random.Random(seed), eventful_run(tmp_path / "run")
    summarize(run.folder)
    for turn in range(24):
        if chance.random() < 0.3:
            cause = chance.choice(["rewind", "rollback", "resume", "fork"])
            run.rewind(chance.choice(run.folder.checkpoint_steps()), cause)
        else:
            run.train(1).emit(events.Sample(name="story", text=str(turn)))
        if chance.random() < 0.3:
            summarize(run.folder)
        if turn % 6 == 5:
            assert assert_shows_the_journal(run.folder).summary_holds.result()


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_released_formats_journal_may_be_summed_up_wherever_a_kill_cut_it(tmp_path, name):
    whole = (Path(__file__).parents[2] / "fixtures" / name / "events.jsonl").read_bytes()
    (folder := RunFolder(tmp_path / "run")).path.mkdir()
    for size in range(0, len(whole), len(whole) // 25):
        folder.summary.unlink(missing_ok=True)
        folder.journal.write_bytes(whole[:size])
        summarize(folder)
        folder.journal.write_bytes(whole)
        assert assert_shows_the_journal(folder).summary_holds.result()


def test_what_a_summary_covers_is_not_parsed_again(run, monkeypatch):
    summarize(run.folder)
    run.log({"train/loss": [0.25]})
    applied, apply = [], History._add_numbers
    monkeypatch.setattr(History, "_add_numbers", lambda *args: applied.append(args[1].step) or apply(*args))
    history = read(run.folder)
    assert applied == [301]
    assert nearest_value(history, "lr", 7) == nearest_value(from_the_journal_alone(run.folder), "lr", 7)


def cut_short(run):
    run.folder.journal.write_bytes(run.folder.journal.read_bytes()[:15_000])


def cut_short_and_grown_again(run):
    cut_short(run)
    run.rewind(100, "resume").train(4)


def damage(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0x40
    file.write_bytes(data)


def of_another_run(run):
    other = FakeRun(run.folder.path.with_name("other"), seed=1).start().train(2)
    summarize(other.folder)
    shutil.copy(other.folder.summary, run.folder.summary)


MISHAPS = {
    "journal cut short": cut_short,
    "journal cut short and grown again": cut_short_and_grown_again,
    "journal emptied": lambda run: run.folder.journal.write_bytes(b""),
    "journal damaged": lambda run: damage(run.folder.journal),
    "summary damaged": lambda run: damage(run.folder.summary),
    "summary emptied": lambda run: run.folder.summary.write_bytes(b""),
    "summary cut short": lambda run: run.folder.summary.write_bytes(run.folder.summary.read_bytes()[:999]),
    "summary of another run": of_another_run,
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_journal_stays_the_truth(run, mishap):
    summarize(run.folder)
    MISHAPS[mishap](run)
    assert assert_shows_the_journal(run.folder).summary_holds is None


def test_another_releases_summary_is_ignored(run, monkeypatch):
    summarize(run.folder)
    assert read_summary(run.folder)
    monkeypatch.setattr(tui_trainer, "__version__", "99.0")
    assert read_summary(run.folder) is None


def test_a_summary_of_another_shape_is_ignored(run):
    write_summary(run.folder, msgspec.structs.replace(read(run.folder).summary(), seconds=(b"odd", 1)))
    assert read_summary(run.folder) is None


@piloted
async def test_every_view_is_the_same_and_a_reader_writes_nothing(tmp_path):
    run, screens = eventful_run(tmp_path / "run").turn("finished"), []
    for _ in range(2):
        files = {file: file.stat().st_mtime_ns for file in run.folder.path.rglob("*")}
        async with dashboard(run) as user:
            shown = []
            for _ in VIEWS:
                shown.append(await user.settled())
                await user.press("tab")
            screens.append((shown, user.app.session.history.summary_holds is not None))
        assert files == {file: file.stat().st_mtime_ns for file in run.folder.path.rglob("*")}
        summarize(run.folder)
    assert screens == [(screens[0][0], False), (screens[0][0], True)]
