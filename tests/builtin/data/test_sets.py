import gzip
import hashlib
import io
import os
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from tui_trainer.builtin.data import mnist
from tui_trainer.builtin.data.digits import Digits
from tui_trainer.builtin.data.download import download
from tui_trainer.errors import Refusal

IMAGES, LABELS = mnist.FILE_NAMES["test"]
PIXELS = np.random.default_rng(0).integers(256, size=(3, 28, 28), dtype=np.uint8)


def idx(values):
    array = np.asarray(values, np.uint8)
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


FILES = {IMAGES: gzip.compress(idx(PIXELS)), LABELS: gzip.compress(idx([7, 0, 9]))}
CHECKSUMS = {name: hashlib.md5(content).hexdigest() for name, content in FILES.items()}


class Mirrors(BaseHTTPRequestHandler):
    """Serves FILES under /good, and with one fault each under /missing, /wrong, /cut and /held."""

    def do_GET(self):
        self.server.requests.append(self.path)
        _, mirror, name = self.path.split("/")
        if mirror == "missing":
            return self.send_error(404)
        content = FILES[name][::-1] if mirror == "wrong" else FILES[name]
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.server.asked.set()
        if mirror == "held":
            self.server.release.wait(60)
        self.wfile.write(content[:100] if mirror == "cut" else content)
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """The only place that a data set can be downloaded from."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirrors) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.asked, server.release = threading.Event(), threading.Event()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(mnist, "user_cache_path", lambda name: tmp_path / "cache")
        for dataset in (mnist.MNIST, mnist.FashionMNIST):
            monkeypatch.setattr(dataset, "mirrors", (f"{server.url}/good/",))
        monkeypatch.setattr(mnist.MNIST, "checksums", CHECKSUMS)
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.release.set()
        server.shutdown()


def put(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def assert_is_the_sample(dataset):
    torch.testing.assert_close(dataset.tensors[0], torch.tensor(PIXELS[:, None] / 255).float())
    torch.testing.assert_close(dataset.tensors[1], torch.tensor([7, 0, 9]))


def test_the_digits_are_scikit_learns_in_a_stratified_split():
    (pixels, digits), train, test = load_digits(return_X_y=True), Digits("train"), Digits("test")
    assert (len(train), len(test), train[0][0].shape) == (1442, 355, (1, 8, 8))
    for digit in range(10):
        ours = [data.tensors[0][data.tensors[1] == digit].flatten(1) for data in (train, test)]
        theirs = pixels[digits == digit] / 16
        assert np.array_equal(ours[0], np.delete(theirs, np.s_[4::5], axis=0))
        assert np.array_equal(ours[1], theirs[4::5])


def test_debians_fashion_mnist_is_found(server):
    (folder,) = mnist.FashionMNIST.system_folders
    if not folder.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    images, labels = mnist.FashionMNIST("test").tensors
    assert (images.shape, images.min(), images.max()) == ((10000, 1, 28, 28), 0, 1)
    assert labels.bincount().tolist() == [1000] * 10
    assert not server.requests


@pytest.mark.parametrize("inside", [".", "FashionMNIST/raw"])
@pytest.mark.parametrize("files", [FILES, {name[:-3]: gzip.decompress(data) for name, data in FILES.items()}])
def test_files_in_root_come_first(tmp_path, server, inside, files):
    put(tmp_path / inside, files)
    assert_is_the_sample(mnist.FashionMNIST("test", root=tmp_path))
    assert not server.requests


def test_a_set_is_downloaded_once(tmp_path, server, capsys):
    for _ in range(2):
        assert_is_the_sample(mnist.MNIST("test"))
    assert server.requests == [f"/good/{IMAGES}", f"/good/{LABELS}"]
    assert (tmp_path / "cache/MNIST/raw" / IMAGES).read_bytes() == FILES[IMAGES]
    assert "\x1b" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mirror", "cause"), [("missing", "404"), ("wrong", "checksum"), ("cut", "after 100")]
)
def test_a_bad_download_leaves_nothing_and_the_next_mirror_is_tried(tmp_path, server, mirror, cause):
    with pytest.raises(Refusal, match=cause):
        mnist.MNIST("test", root=tmp_path, mirror=f"{server.url}/{mirror}")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"]
    download(tmp_path / IMAGES, [f"{server.url}/{mirror}", f"{server.url}/good"], CHECKSUMS[IMAGES])
    assert (tmp_path / IMAGES).read_bytes() == FILES[IMAGES]


def test_a_terminal_gets_a_progress_bar(tmp_path, server, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stderr", Terminal())
    download(tmp_path / IMAGES, [f"{server.url}/good"], CHECKSUMS[IMAGES])
    assert "━━━" in sys.stderr.getvalue()
    assert "2.4/2.4 kB" in sys.stderr.getvalue()


def start_download(stack, path, mirror):
    script = (
        "import sys, pathlib; from tui_trainer.builtin.data.download import download;"
        "download(pathlib.Path(sys.argv[1]), [sys.argv[2]], sys.argv[3])"
    )
    command = [sys.executable, "-c", script, os.fspath(path), mirror, CHECKSUMS[path.name]]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    return process


def test_ten_jobs_share_one_download(tmp_path, server):
    with ExitStack() as stack:
        jobs = [start_download(stack, tmp_path / "new" / IMAGES, f"{server.url}/held") for _ in range(10)]
        assert sorted(job.stderr.readline().split()[0] for job in jobs) == ["Downloading"] + ["Waiting"] * 9
        assert not (tmp_path / "new" / IMAGES).exists()
        server.release.set()
        assert [job.wait() for job in jobs] == [0] * 10
    assert len(server.requests) == 1
    assert (tmp_path / "new" / IMAGES).read_bytes() == FILES[IMAGES]


def test_a_killed_download_blocks_nobody(tmp_path, server):
    with ExitStack() as stack:
        start_download(stack, tmp_path / IMAGES, f"{server.url}/held")
        assert server.asked.wait(60)
    download(tmp_path / IMAGES, [f"{server.url}/good"], CHECKSUMS[IMAGES])
    assert (tmp_path / IMAGES).read_bytes() == FILES[IMAGES]
    assert not list(tmp_path.glob("*.part"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({IMAGES: FILES[IMAGES][:200]}, "truncated"),
        ({IMAGES: idx(PIXELS)[:-1]}, "truncated"),
        ({IMAGES: FILES[IMAGES][:-8] + bytes(8)}, "corrupt"),
        ({IMAGES: b"<html>Not found</html>"}, "not an IDX file"),
        ({LABELS: idx([1, 2])}, "2 labels"),
        ({LABELS: idx([1, 2, 10])}, "label 10"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, damage, cause):
    put(tmp_path, FILES | damage)
    with pytest.raises(Refusal, match=f"{next(iter(damage))}.*{cause}"):
        mnist.MNIST("test", root=tmp_path)


def test_wrong_arguments_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match="Choose another `root`"):
        mnist.MNIST("test", root=tmp_path / "file")
    with pytest.raises(ValueError, match="split must be one of train, test"):
        Digits("val")
