import math

from tui_trainer.dashboard.views.log import LINES_KEPT, LogTail


def test_a_flood_of_lines_is_bounded_and_still_searched_whole(tmp_path):
    log = tmp_path / "train.log"
    lines = b"".join(b"line %d\n" % number for number in range(200_000))
    log.write_bytes(b"the Needle\n" + lines + b"x" * 10**5 + b"\n10%\r100% \xff\nunfinis")
    tail, search = LogTail(log), LogTail(log, "needle")
    tail.read(math.inf)
    search.read(math.inf)
    assert len(tail.lines) == LINES_KEPT
    assert list(tail.lines)[-3:] == ["line 199999", "x" * 2000, "100% \ufffd"]
    assert list(search.lines) == ["the Needle"]
