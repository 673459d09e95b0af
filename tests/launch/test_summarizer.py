import errno
import shutil

import pytest

from tests.dashboard.data.test_summary import assert_shows_the_journal, damage
from tests.dashboard.fakes import FakeRun
from tests.run.tools import begin, end
from tests.support.training import small_job, train
from tui_trainer.dashboard.data import summary
from tui_trainer.dashboard.data.summary import read_summary
from tui_trainer.launch import summarizer
from tui_trainer.launch.summarizer import Summarizer
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.removal import Removal


@pytest.fixture(autouse=True)
def short_journals_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(summarizer, "_WORTH_BYTES", 1000)
    monkeypatch.setattr(summarizer, "_SLICE_SECONDS", 60)


def assert_is_summarized(folder):
    assert assert_shows_the_journal(folder).summary_holds.result()


@pytest.mark.slow
def test_launches_keep_it_through_a_rewind_a_resume_a_move_and_a_fork_and_rm_takes_it(tmp_path):
    job = small_job(checkpoint={"every_steps": 3, "keep": 9})
    run = train(job, run_dir="run", at={8: "rewind 6", 11: "quit"}, code=None)
    assert_is_summarized(run.folder)
    run.path.rename("moved")
    run = train(None, resume="moved")
    assert read_summary(run.folder).last_step == 18
    assert_is_summarized(run.folder)
    fork = train(job, run_dir="fork", resume=run.folder.checkpoint(9))
    assert fork.folder != run.folder
    assert_is_summarized(fork.folder)
    Removal(run.path).carry_out()
    assert not run.path.exists()


def test_a_live_runs_is_written_ever_more_rarely_and_never_more_than_the_journal(tmp_path):
    run = FakeRun(tmp_path / "run").start()
    sink, sizes = Summarizer(run.folder), {}
    for _ in range(40):
        run.log({"a": [0.123456789] * 50, "b": [0.987654321] * 50})
        sink.flush()
        sizes[read_summary(run.folder).offset] = run.folder.summary.stat().st_size
    assert 2 < len(sizes) < 10
    assert sum(list(sizes.values())[:-1]) < run.folder.journal.stat().st_size
    assert_is_summarized(run.folder)


def test_a_short_run_has_none(tmp_path):
    run = FakeRun(tmp_path / "run")
    Summarizer(run.folder).close()
    assert not run.folder.summary.exists()


def test_a_launch_replaces_one_that_the_journal_no_longer_bears_out(tmp_path):
    run = FakeRun(tmp_path / "run").start().train(3)
    Summarizer(run.folder).close()
    damage(run.folder.journal)
    Summarizer(run.folder).close()
    assert_is_summarized(run.folder)


def test_a_full_disk_only_puts_it_off(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = FakeRun(tmp_path / "run").start().train(1)
    sink = Summarizer(run.folder)
    with monkeypatch.context() as full:
        full.setattr(summary, "write_whole", refuse)
        sink.flush()
    assert not run.folder.summary.exists()
    run.train(1)
    sink.flush()
    assert_is_summarized(run.folder)


def test_it_is_rescued_with_a_deleted_run(tmp_path):
    writer = begin(FakeRun(tmp_path / "run").start().train(1).folder)
    Summarizer(writer.folder).flush()
    shutil.rmtree(tmp_path / "run")
    assert writer.folder.path.name == "run.rescued"
    end(writer)
    assert_is_summarized(RunFolder(tmp_path / "run.rescued"))
