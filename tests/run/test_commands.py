from concurrent.futures import ThreadPoolExecutor

import pytest

from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command, collect, parse_command, post, withdraw


@pytest.mark.parametrize(
    "words",
    [
        "",
        "exec",
        "save now",
        "lr",
        "lr fast",
        "lr 0",
        "lr -1",
        "lr nanx",
        "lr inf",
        "rewind -1",
        "set",
        "set a",
    ],
)
def test_a_command_of_the_wrong_form_is_refused(words):
    with pytest.raises(Refusal):
        parse_command(words.split(), "ctl")


def test_commands_arrive_once_and_in_order(folder):
    commands = [Command("lr", (f"{number}x",)) for number in range(1, 30)]
    for command in commands:
        post(folder, "a", command)
    assert collect(folder, "a") == commands
    assert collect(folder, "a") == []


def test_a_command_is_either_taken_or_withdrawn(folder):
    letters = {(command := Command("save")).id: post(folder, "a", command) for _ in range(200)}
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(collect, folder, "a")
        withdrawn = [key for key, letter in reversed(letters.items()) if withdraw(letter)]
    assert sorted(withdrawn + [command.id for command in taking.result()]) == sorted(letters)


def test_commands_for_another_launch_and_garbage_are_thrown_away(folder):
    post(folder, "earlier", Command("quit"))
    post(folder, "a", Command("save")).write_text('{"action": "import os"}')
    post(folder, "a", Command("save")).write_bytes(b"\xff")
    assert collect(folder, "a") == []
    assert [path.name for path in folder.path.iterdir()] == ["run.json"]
