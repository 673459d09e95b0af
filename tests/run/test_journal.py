import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.run.tools import launched
from tui_trainer.errors import Refusal
from tui_trainer.run import strict_json
from tui_trainer.run.events import Message, Scalars
from tui_trainer.run.journal import JournalReader, encode_events, last_event, open_journal, read_events


def texts(events):
    return [event.text for event in events if isinstance(event, Message)]


def damaged_lines(folder):
    return len(folder.journal.read_bytes().splitlines()) - len(list(JournalReader(folder.journal)))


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
    assert (texts(JournalReader(folder.journal)), damaged_lines(folder)) == (["whole", "next"], 0)


def test_a_damaged_line_costs_only_itself(folder):
    lines = [encode_events([launched()]), b"\0\xff\n", encode_events([Message(text="after")]), b"{}\n"]
    folder.journal.write_bytes(b"".join(lines))
    assert (texts(JournalReader(folder.journal)), damaged_lines(folder)) == (["after"], 2)
    assert last_event(folder.journal).text == "after"


@pytest.mark.parametrize("length", [10, 3_000_000])
def test_the_last_event_of_a_long_journal_is_found(folder, length):
    last = Message(text="ü" * length)
    folder.journal.write_bytes(encode_events([launched(), *[Message(text="earlier" * 99)] * 2000, last]))
    assert last_event(folder.journal) == last


def test_a_later_launch_of_a_newer_format_is_refused(folder):
    folder.journal.write_bytes(encode_events([launched(), launched(format=2)]))
    with pytest.raises(Refusal, match="format 2"):
        read_events(folder.journal, Message)
