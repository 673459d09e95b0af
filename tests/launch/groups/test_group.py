"""A kind of group other than folds needs nothing but its plan."""

from types import SimpleNamespace

import pytest

from tests.support.training import Trained, assert_identical, small_job, train
from tui_trainer.launch.groups import group
from tui_trainer.launch.summary import summary
from tui_trainer.run.folder import MEMBER_KINDS, MemberKind


class Trials:
    """The second cannot be built, and each one's rate depends on how many have finished."""

    kind, numbers, needs_all = "trial", (1, 2, 3), False

    def __init__(self, config):
        self.config = config

    def config_of(self, number, done):
        dropout = 7 if number == 2 else 0.2
        return self.config.with_overrides(
            ["tags=[]", f"model.dropout={dropout}", f"optimizer.lr={0.01 * (1 + len(done))}"]
        )

    def report(self, folder, done, warn):
        folder.table(self.kind).write_text(" ".join(trial.path.name for trial in done.values()))
        return {"mean/number": sum(done) / len(done)}


@pytest.fixture(autouse=True)
def trials(monkeypatch):
    monkeypatch.setitem(MEMBER_KINDS, "trial", MemberKind("a search", digits=3))
    plans = SimpleNamespace(of=lambda config: Trials(config) if config.settings.tags else None)
    monkeypatch.setattr(group, "Folds", plans)


def test_it_goes_on_past_a_failure_and_after_an_interruption():
    left = train(small_job(tags=["search"]), run_dir="run", at={3: "quit"}, code=75)
    assert (left.status.member, left.status.step, left.status.folds) == ("trial 1", 3, [])

    run = train(small_job(tags=["search"]), run_dir="run")
    states = [Trained(trial.path).status.state for trial in run.folder.members()]
    assert states == ["finished", "failed", "finished"]
    assert (run.path / "trials.csv").read_text() == "trial-001 trial-003"
    assert "of trial 3: trained 2 trials\n  number  2.000" in summary(run.folder, run.status)
    assert_identical(Trained("run/trial-003"), train(small_job(), "optimizer.lr=0.02"))
