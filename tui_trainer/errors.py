"""The errors that are told to the user as a message, without a traceback."""

import contextlib
from collections.abc import Iterator


class Refusal(Exception):
    """A command, a config or a file that cannot be used as it is. The text names the cause."""

    exit_code = 2


class LiveElsewhere(Refusal):
    """Another process is training in the run's folder."""

    exit_code = 4


class Exit(Exception):
    """Ends a command that has already told why."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code


@contextlib.contextmanager
def refusing(words: str) -> Iterator[None]:
    """Turns an OSError into a `Refusal`: these words, and then its cause."""
    try:
        yield
    except OSError as error:
        raise Refusal(f"{words}: {error.strerror or error}") from None


def is_out_of_memory(error: BaseException) -> bool:
    by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    in_words = any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    return by_type or (isinstance(error, RuntimeError) and in_words)
