from pathlib import Path

import pytest

from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder, differing_keys, find_runs


def test_a_folder_of_runs_means_its_newest(tmp_path):
    for name in ("002", "999", "1000", "1001"):
        (tmp_path / "runs" / name).mkdir(parents=True)
        if name != "1001":
            (tmp_path / "runs" / name / "run.json").touch()
    assert str(RunFolder.existing(Path("runs"))) == "runs/1000"
    assert len(list(find_runs(tmp_path))) == 3
    for path, cause in (("runs/1001", "is not a run folder"), ("none", "does not exist")):
        with pytest.raises(Refusal, match=cause):
            RunFolder.existing(Path(path))


def test_differing_keys():
    assert differing_keys([{"a": 1, "b": 2}, {"a": 1, "b": 3, "c": 0}]) == ["b", "c"]
