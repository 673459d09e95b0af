"""Downloads a file once, however many processes ask, and lets it appear only whole and verified."""

import hashlib
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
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


class _MirrorFailed(Exception):
    """A fault at the far end, which another mirror may not have."""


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
                _try_mirrors(path, mirrors, md5)
    except OSError as error:
        raise Refusal(f"Cannot write {path}: {error.strerror or error}. Choose another `root`.") from None


def _try_mirrors(path: Path, mirrors: Sequence[str], md5: str) -> None:
    # The lock makes one name safe, and the next try overwrites what a killed process left.
    partial = path.with_name(f".{path.name}.part")
    faults = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{path.name}"
        _say(f"Downloading {url}")
        try:
            _fetch(url, partial, md5)
            partial.replace(path)
        except _MirrorFailed as fault:
            faults.append(f"\n  {url}: {fault}")
        else:
            _say(f"Saved {path}")
            return
        finally:
            partial.unlink(missing_ok=True)
    raise Refusal(f"Cannot download {path.name}:{''.join(faults)}\nYou can put the file in {path.parent}.")


def _fetch(url: str, destination: Path, md5: str) -> None:
    digest, received, drawn = hashlib.md5(usedforsecurity=False), 0, -math.inf
    try:
        with destination.open("wb") as file:
            for chunk, size in _chunks(url):
                digest.update(chunk)
                received += file.write(chunk)
                # Also where stderr is no terminal: a run catches it, and knows where a bar can be shown.
                if received == size or time.monotonic() - drawn >= _REDRAW_SECONDS:
                    drawn = time.monotonic()
                    _say(f"\r{_bar(received, size)}", end="")
            file.flush()
            os.fsync(file.fileno())
    finally:
        if received:
            _say("")
    if digest.hexdigest() != md5:
        raise _MirrorFailed(f"its MD5 checksum is {digest.hexdigest()}, not {md5}")


def _chunks(url: str) -> Iterator[tuple[bytes, int | None]]:
    """Each with the size of the whole. A fault in writing them is none of the mirror's."""
    received = 0
    try:
        with urlopen(url, timeout=STALL_SECONDS) as response:
            size = int(response.headers.get("Content-Length", 0)) or None
            while chunk := response.read(CHUNK_BYTES):
                received += len(chunk)
                yield chunk, size
    except (OSError, HTTPException, ValueError) as error:
        raise _MirrorFailed(error) from None
    if size is not None and received < size:
        raise _MirrorFailed(f"the connection closed after {received:,} of {size:,} bytes")


def _bar(received: int, size: int | None) -> str:
    unit, suffix = pick_unit_and_suffix(size or received, ["B", "kB", "MB", "GB"], 1000)
    if size is None:
        return f"downloading {received / unit:5.1f} {suffix}"
    done, left = "━─" if "utf" in (sys.stderr.encoding or "utf-8").lower() else "#."
    bar = (done * min(_BAR_CELLS, _BAR_CELLS * received // size)).ljust(_BAR_CELLS, left)
    return f"downloading {bar} {received / unit:.1f}/{size / unit:.1f} {suffix}"


def _say(line: str, end: str = "\n") -> None:
    print(line, end=end, file=sys.stderr, flush=True)
