import contextlib
import errno
import io
from collections import Counter, deque
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from tui_trainer.engine.checkpoints.file import Damaged, read_tensors, write_tensors
from tui_trainer.engine.checkpoints.snapshot import restored, snapshot
from tui_trainer.errors import Refusal

FILE = Path("state.pt")
STATE = {"step": 3, "weight": torch.arange(1.0, 7.0)}


def through_a_file(state):
    write_tensors(FILE, snapshot(state))
    return restored(read_tensors(FILE))


def test_whichever_bit_flips_the_file_is_refused_or_unchanged():
    write_tensors(FILE, STATE)
    whole = FILE.read_bytes()
    entry = whole.rindex(b"PK\1\2", 0, whole.rindex(b"data/0"))  # no checksum covers the archive's index
    for place in [*range(8 * entry, 8 * (entry + 46)), *range(0, 8 * len(whole), 61)]:
        flipped = bytearray(whole)
        flipped[place // 8] ^= 1 << place % 8
        FILE.write_bytes(flipped)
        with contextlib.suppress(Damaged):
            assert repr(read_tensors(FILE)) == repr(STATE), f"bit {place}"


def test_wherever_it_is_cut_the_file_is_refused():
    write_tensors(FILE, STATE)
    whole = FILE.read_bytes()
    for length in range(0, len(whole), 13):
        FILE.write_bytes(whole[:length])
        with pytest.raises(Damaged):
            read_tensors(FILE)


def test_a_program_that_turned_checksums_off_still_gets_usable_checkpoints():
    torch.serialization.set_crc32_options(False)
    assert repr(through_a_file(STATE)) == repr(STATE)


def test_training_cannot_change_a_snapshot():
    state = {"weight": torch.zeros(2), "array": np.zeros(2), "list": [[0]]}
    before, taken = repr(state), snapshot(state)
    state["weight"] += 1
    state["array"] += 1
    state["list"][0].append(1)
    assert repr(restored(taken)) == before


def test_what_users_keep_in_a_state_dict_comes_back():
    state = {
        "array": np.arange(6, dtype=np.int16).reshape(2, 3).T,
        "path": Path("a/b"),
        "seen": {1, 2},
        "recent": deque([1.5], maxlen=3),
        "counts": Counter(a=2),
        7: (None, b"raw", torch.ones(2, dtype=torch.bfloat16)),
    }
    assert repr(through_a_file(state)) == repr(state)
    assert through_a_file({"mean": np.float32(0.5)}) == {"mean": 0.5}


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    loaded = through_a_file(model.state_dict())
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()


def test_an_object_that_is_not_data_is_refused_by_its_place():
    with pytest.raises(Refusal, match=r"state\.probe\[0\] is a function"):
        snapshot({"probe": [through_a_file]})


@pytest.mark.parametrize("room", [0, 100, 10_000, 40_500])
def test_a_full_disk_is_named_wherever_in_the_file_it_strikes(tmp_path, room):
    class Small(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    replacing = mock.patch("tui_trainer.engine.checkpoints.file.replacing", lambda *_, **__: Small())
    with replacing, pytest.raises(OSError, match="No space left"):
        write_tensors(tmp_path / "weights.pt", {"weight": torch.zeros(10_000)})
