import io
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tui_trainer.errors import Refusal
from tui_trainer.run import strict_json
from tui_trainer.run.events import CheckpointInfo, Checkpoints, Evaluated, Launched, Message, Scalars, Segment
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader, encode_events, last_event, open_journal, read_events
from tui_trainer.run.read.history import history, write_history
from tui_trainer.run.read.liveness import status_from_journal
from tui_trainer.run.status import Status, read_snapshot
from tui_trainer.run.write.recorder import Recorder


def launched(format=1):
    return Launched(
        format=format, launch="a", config={}, config_text="", command=[], host="", pid=1, versions={}
    )


def texts(events):
    return [event.text for event in events if isinstance(event, Message)]


def begin(folder):
    recorder = Recorder(folder, Status(), str)
    recorder.emit(launched())
    recorder.scribe.start()
    recorder.scribe.open_journal()
    return recorder


@given(st.lists(st.floats() | st.none()))
def test_any_number_survives_as_strict_json(column):
    def refuse(constant):
        raise AssertionError(constant)

    block = Scalars(first_step=1, epoch=1, samples=1, started=0.0, ended=1.0, columns={"loss": column})
    line = encode_events([block])
    json.loads(line, parse_constant=refuse)
    assert repr(strict_json.decode(line, Scalars).columns["loss"]) == repr(column)


def test_a_reader_gets_each_event_once_wherever_the_writer_stands(folder):
    data = encode_events([launched(), Message(text="one\nline"), Message(text="zwölf")])
    reader, seen = JournalReader(folder.journal), []
    assert reader.read() == []
    for end in range(len(data) + 1):
        folder.journal.write_bytes(data[:end])
        seen += reader.read()
    assert encode_events(seen) == data


def test_a_line_torn_by_a_crash_is_cut_off_before_more_is_written(folder):
    folder.journal.write_bytes(encode_events([launched(), Message(text="whole"), Message(text="torn")])[:-5])
    assert last_event(folder.journal).text == "whole"
    journal = open_journal(folder)
    journal.append(encode_events([Message(text="next")]))
    journal.close()
    reader = JournalReader(folder.journal)
    assert (texts(reader), reader.damaged_lines) == (["whole", "next"], 0)


def test_a_damaged_line_costs_only_itself(folder):
    lines = [encode_events([launched()]), b"\0\xff\n", encode_events([Message(text="after")]), b"{}\n"]
    folder.journal.write_bytes(b"".join(lines))
    reader = JournalReader(folder.journal)
    assert (texts(reader), reader.damaged_lines) == (["after"], 2)
    assert last_event(folder.journal).text == "after"


def test_a_later_launch_of_a_newer_format_is_refused(folder):
    folder.journal.write_bytes(encode_events([launched(), launched(format=2)]))
    with pytest.raises(Refusal, match="format 2"):
        read_events(folder.journal, Message)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 99)), min_size=1, max_size=5))
def test_the_history_is_that_of_the_surviving_line(tmp_path_factory, moves):
    """Each move takes some steps, and then goes back to any earlier point, also of an abandoned line."""
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    recorder = Recorder(folder, Status(), str)
    recorder.emit(launched())
    recorder.scribe.open_journal()
    recorder.open_segment(Segment(cause="start", parent=None, inherited=0, epoch=0))
    line, points = [], []
    for steps, back in moves:
        for _ in range(steps):
            line = [*line, float(len(points))]
            recorder.log_step(len(line), 1, 1, 0.0, {"loss": line[-1]})
            points.append((recorder.mark(), line))
        (parent, inherited), line = points[back % len(points)]
        recorder.open_segment(
            Segment(cause="rewind", parent=parent, inherited=inherited, step=len(line), epoch=0)
        )
    recorder.scribe.write_events()
    assert [(row.step, row.value) for row in history(folder.journal)] == list(enumerate(line, 1))
    assert (recorder.status().step, recorder.status().metrics) == (len(line), {"loss": line[-1]})


def test_the_snapshot_and_the_export_tell_what_the_journal_holds(folder):
    recorder = begin(folder)
    recorder.log_step(1, 1, 4, 0.1, {"loss": math.inf, "=sum": 1.0})
    recorder.log_step(2, 1, 4, 0.2, {"loss": 0.1 + 0.2})
    for value in (9.0, math.nan):
        recorder.emit(Evaluated(epoch=1, seconds=0.3, cause="request", values={"val/loss": value}))
    recorder.scribe.close()

    for status in (read_snapshot(folder), status_from_journal(folder)):
        assert (status.step, repr(status.metrics)) == (
            2,
            repr({"loss": 0.1 + 0.2, "=sum": 1.0, "val/loss": math.nan}),
        )
    write_history(folder.journal, file := io.StringIO())
    assert file.getvalue().split() == [
        "step,epoch,name,value",
        "1,1,'=sum,1.0",
        "1,1,loss,inf",
        "2,1,loss,0.30000000000000004",
        "2,1,val/loss,nan",
    ]


def test_nothing_can_be_saved_once_the_journal_is_closed(folder):
    recorder = begin(folder)
    recorder.scribe.close()
    with pytest.raises(OSError, match="the launch is over"):
        recorder.sync()


def test_pinning_an_older_checkpoint_does_not_make_it_the_newest():
    status = Status(step=14)
    for step in (6, 12, 6):
        info = CheckpointInfo(step, epoch=0, time=0, size=0, healthy=True, pinned=True, best_step=None)
        status.apply(Checkpoints(step=step, saved=[info], removed=[], best_step=None))
    assert status.checkpoint_step == 12
