"""For a process that leaves by `os._exit`."""

import atexit


def run_exit_handlers() -> None:
    """Those of the user's libraries, which finish their logs and uploads there."""
    atexit._run_exitfuncs()
