"""A process's peak resident memory, on Linux."""

import re
from pathlib import Path

STATUS = Path("/proc/self/status")


def own_peak() -> int:
    """Not by `getrusage`, whose figure begins at that of the process that started this one."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", STATUS.read_text())
    return 1024 * int(kilobytes)
