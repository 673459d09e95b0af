import shutil
from pathlib import Path

import pytest

from tests.support.training import PARTS, assert_identical, small_job, train, write_config
from tui_trainer.errors import Refusal


@pytest.fixture
def job():
    """A config file beside the Python file that it names."""
    shutil.copy(PARTS, "parts.py")
    file = write_config(small_job(train={"epochs": 2}))
    file.write_text(file.read_text().replace(str(PARTS), "parts.py"))
    return file


def leave(job, *overrides, **options):
    return train(job, *overrides, at={3: "quit"}, code=75, **options)


def edit(file):
    Path(file).write_text(Path(file).read_text() + "\nEDITED = True\n")


def test_the_same_command_continues_then_reports_and_fresh_starts_anew(job):
    first = leave(job)
    assert first.path == Path("runs/small/001").absolute()
    second = train(job)
    assert second.path == first.path
    assert "continuing runs/small/001, which was interrupted at step 3" in second.log
    assert (train(job).ending, train(job).path) == (None, first.path)
    assert train(job, fresh=True).path.name == "002"


@pytest.mark.parametrize(
    "override", ["device=auto", "data.workers=1", "tags=[a]", "log.layers=false", "checkpoint.keep=9"]
)
def test_keys_that_make_no_other_run(job, override):
    assert leave(job).path == train(job, override).path


def test_another_config_starts_the_next_number_and_names_what_it_passed_over(job):
    leave(job)
    run = train(job, "optimizer.lr=0.1")
    assert run.path.name == "002"
    assert "passed over the unfinished runs/small/001, as its config differs in optimizer.lr" in run.log


def test_an_edited_python_file_makes_another_run(job):
    leave(job)
    edit("parts.py")
    run = train(job)
    assert run.path.name == "002"
    assert "parts.py changed since" in run.log


def test_values_from_the_environment_count(job, monkeypatch):
    monkeypatch.setenv("DROPOUT", "0.1")
    first = leave(job, "model.dropout=${env:DROPOUT}")
    monkeypatch.setenv("DROPOUT", "0.3")
    assert train(job, "model.dropout=${env:DROPOUT}").path != first.path
    monkeypatch.setenv("DROPOUT", "0.1")
    assert train(job, "model.dropout=${env:DROPOUT}").path == first.path


def test_a_null_seed_is_drawn_recorded_and_never_matched(job):
    first, second = leave(job, "seed=null"), train(job, "seed=null")
    seed = first.folder.read_identity().seed
    assert seed != second.folder.read_identity().seed
    assert_identical(train(job, "seed=null", resume=first.path), train(job, f"seed={seed}", fresh=True))


def test_a_requeued_slurm_job_continues_its_run_in_spite_of_an_edit(job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    first = leave(job)
    edit("parts.py")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run = train(job)
    assert run.path == first.path
    assert "parts.py changed since this run's last launch" in run.log


def test_nothing_is_ever_overwritten(job):
    run = train(job, run_dir="run")
    before = run.folder.journal.read_bytes()
    with pytest.raises(Refusal, match="nothing is ever overwritten"):
        train(job, run_dir="run", fresh=True)
    with pytest.raises(Refusal, match=r"model\.dropout: was 0\.2 in this run"):
        train(job, "model.dropout=0.5", run_dir="run")
    assert run.folder.journal.read_bytes() == before
    Path("mine").mkdir()
    Path("mine/model.pt").write_text("precious")
    with pytest.raises(Refusal, match=r"has model\.pt"):
        train(job, run_dir="mine")


def test_a_moved_run_continues_from_its_copies_of_the_sources(job):
    unbroken = train(job, run_dir="unbroken")
    leave(job, run_dir="run")
    shutil.move("run", "elsewhere")
    Path("parts.py").unlink()
    job.unlink()
    assert_identical(train(None, resume="elsewhere"), unbroken)


def test_a_moved_project_continues(job):
    unbroken = train(job, run_dir="unbroken")
    leave(job, run_dir="run")
    Path("moved").mkdir()
    for file in ("parts.py", job):
        shutil.move(file, "moved")
    assert_identical(train("moved/job.yaml", run_dir="run"), unbroken)


def test_the_saved_config_runs_from_any_folder(job, monkeypatch):
    run = train(job, "optimizer.lr=0.03")
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert_identical(train(run.folder.config), run)


def test_a_failed_run_keeps_its_checkpoints_and_continues_once_mended(job):
    unbroken = train(job, run_dir="unbroken")
    step = "def step(model, batch, context):\n    {}\n    output = model(batch[0])\n"
    step += "    return dict(loss=context.loss(output, batch[1]), output=output, target=batch[1])\n"
    Path("step.py").write_text(step.format("assert context.step < 9, 'my fault'"))
    failed = train(job, "step=step.py:step", run_dir="run", code=1)
    assert (failed.status.state, failed.status.reason) == ("failed", "AssertionError: my fault")
    assert failed.folder.checkpoint_steps()[-1] == 6
    Path("step.py").write_text(step.format("pass"))
    assert_identical(train(job, "step=step.py:step", run_dir="run"), unbroken)
