"""Downloads a file once, however many processes ask, and lets it appear only whole and verified."""

import hashlib
import math
import os
import sys
import time
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock, Timeout
from rich.filesize import pick_unit_and_suffix

from tui_trainer.errors import Refusal

CHUNK_BYTES = 1 << 16
STALL_SECONDS = 30
_REDRAW_SECONDS = 0.2
_BAR_CELLS = 20


def download(path: Path, mirrors: Sequence[str], md5: str) -> None:
    """Fetches `path.name` from the first mirror that serves it intact, unless `path` is there by then."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock"))
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            _say(f"Waiting for another process to download {path.name}")
            held = lock.acquire()
        with held:
            if not path.exists():
                _save(path, _from_mirrors(path, mirrors, md5))
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror or error}. Choose another `root`.") from None


def _save(path: Path, content: bytes) -> None:
    # The lock makes one name safe, and the next try overwrites what a killed process left.
    partial = path.with_name(f".{path.name}.part")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _say(f"Saved {path}")


def _from_mirrors(path: Path, mirrors: Sequence[str], md5: str) -> bytes:
    faults = ""
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{path.name}"
        _say(f"Downloading {url}")
        try:
            return _fetch(url, md5)
        except (OSError, HTTPException, ValueError) as fault:
            faults += f"\n  {url}: {fault}"
    raise Refusal(f"Cannot download {path.name}:{faults}\nYou can put the file in {path.parent}.")


def _fetch(url: str, md5: str) -> bytes:
    """Into memory, where the data set is held anyway."""
    content, drawn = bytearray(), -math.inf
    try:
        with urlopen(url, timeout=STALL_SECONDS) as response:
            size = int(response.headers.get("Content-Length", 0)) or None
            while chunk := response.read(CHUNK_BYTES):
                content += chunk
                # Also where stderr is no terminal: a run catches it, and knows where a bar can be shown.
                if len(content) == size or time.monotonic() - drawn >= _REDRAW_SECONDS:
                    drawn = time.monotonic()
                    _say(f"\r{_bar(len(content), size)}", end="")
    finally:
        if content:
            _say("")
    if size is not None and len(content) < size:
        raise ValueError(f"the connection closed after {len(content):,} of {size:,} bytes")
    if (found := hashlib.md5(content, usedforsecurity=False).hexdigest()) != md5:
        raise ValueError(f"its MD5 checksum is {found}, not {md5}")
    return bytes(content)


def _bar(received: int, size: int | None) -> str:
    unit, suffix = pick_unit_and_suffix(size or received, ["B", "kB", "MB", "GB"], 1000)
    if size is None:
        return f"downloading {received / unit:5.1f} {suffix}"
    done, left = "━─" if "utf" in (sys.stderr.encoding or "utf-8").lower() else "#."
    bar = (done * min(_BAR_CELLS, _BAR_CELLS * received // size)).ljust(_BAR_CELLS, left)
    return f"downloading {bar} {received / unit:.1f}/{size / unit:.1f} {suffix}"


def _say(line: str, end: str = "\n") -> None:
    print(line, end=end, file=sys.stderr, flush=True)
