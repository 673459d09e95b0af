"""The errors that are told to the user as a message, without a traceback."""


class Refusal(Exception):
    """A command, a config or a file that cannot be used as it is. The text names the cause."""

    exit_code = 2


class LiveElsewhere(Refusal):
    """Another process is training in the run's folder."""

    exit_code = 4
