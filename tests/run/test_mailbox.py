from concurrent.futures import ThreadPoolExecutor

from tui_trainer.run import mailbox
from tui_trainer.run.commands import Command


def test_commands_arrive_once_and_in_order(folder):
    commands = [Command("lr", (f"{number}x",)) for number in range(1, 30)]
    for command in commands:
        mailbox.post(folder, "a", command)
    assert mailbox.collect(folder, "a") == commands
    assert mailbox.collect(folder, "a") == []


def test_a_command_is_either_taken_or_withdrawn(folder):
    letters = {(command := Command("save")).id: mailbox.post(folder, "a", command) for _ in range(200)}
    with ThreadPoolExecutor() as pool:
        taking = pool.submit(mailbox.collect, folder, "a")
        withdrawn = [key for key, letter in reversed(letters.items()) if mailbox.withdraw(letter)]
    assert sorted(withdrawn + [command.id for command in taking.result()]) == sorted(letters)


def test_commands_for_another_launch_and_garbage_are_thrown_away(folder):
    mailbox.post(folder, "earlier", Command("quit"))
    mailbox.post(folder, "a", Command("save")).write_text('{"action": "import os"}')
    mailbox.post(folder, "a", Command("save")).write_bytes(b"\xff")
    assert mailbox.collect(folder, "a") == []
    assert [path.name for path in folder.path.iterdir()] == ["run.json"]
