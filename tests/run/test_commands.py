import pytest

from tui_trainer.errors import Refusal
from tui_trainer.run.commands import parse_command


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
