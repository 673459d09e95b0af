"""Remakes screenshots/ from real runs, which it trains and steers in a temporary folder.

With the argument `gan` it makes those of configs/dcgan.yaml instead, which take as long as all the others.
"""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from terminal_svg import terminal_svg
from textual.pilot import Pilot

from tui_trainer.dashboard.app import Dashboard
from tui_trainer.dashboard.theme import style_of
from tui_trainer.launch.groups.group import start_runner
from tui_trainer.launch.resolve.choosing import DEMO, Request, choose
from tui_trainer.launch.runner import Runner
from tui_trainer.launch.watched.run import WatchedRun
from tui_trainer.run.commands import parse_command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.reader import FolderLink
from tui_trainer.run.status import read_snapshot
from tui_trainer.run.tags import edit_tags

ROOT = Path(__file__).resolve().parents[1]
SCREENSHOTS = ROOT / "screenshots"
WIDE, SMALL = (140, 38), (80, 24)
PATIENCE_SECONDS = 1800
SCRIPT = """
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.tensorboard import SummaryWriter

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float().view(-1, 1, 8, 8) / 16
model = nn.Sequential(
    nn.Conv2d(1, 64, 3), nn.ReLU(), nn.Conv2d(64, 128, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2048, 10)
)
optimizer, writer = torch.optim.AdamW(model.parameters(), 1e-3), SummaryWriter("logs")
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=2400, pct_start=0.1)
for epoch in range(100):
    for rows in torch.randperm(1500).split(64):
        optimizer.zero_grad()
        noisy = images[rows] + 0.3 * torch.randn(len(rows), 1, 8, 8)
        nn.functional.cross_entropy(model(noisy), labels[rows]).backward()
        optimizer.step()
        scheduler.step()
    scores = model(images[1500:])
    writer.add_scalar("Loss/val", nn.functional.cross_entropy(scores, labels[1500:]), epoch)
    writer.add_scalar("Accuracy/val", (scores.argmax(1) == labels[1500:]).float().mean(), epoch)
"""


class Camera:
    def __init__(self, pilot: Pilot) -> None:
        self.pilot, self.app = pilot, pilot.app

    async def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError("the run did not get there")
            await asyncio.sleep(0.02)

    async def shoot(self, name: str, *keys: str) -> None:
        await self.pilot.press(*keys)
        await asyncio.sleep(1)
        if view := getattr(self.app.screen, "view", None):
            view.changed()  # live charts take turns, and a still picture should show them at one moment
            await self.until(lambda: not view.drawing)
        await self.pilot.pause()
        paper = style_of("", self.app.theme_name).bgcolor
        assert paper is not None
        svg = terminal_svg(self.app.rows(), paper.get_truecolor().hex)
        (SCREENSHOTS / f"{name}.svg").write_text(svg, encoding="utf-8")
        print(f"screenshots/{name}.svg")


@contextlib.asynccontextmanager
async def dashboard(link=None, others=(), size=WIDE) -> AsyncIterator[Camera]:
    async with Dashboard(None, link, others).run_test(size=size) as pilot:  # nothing is opened, so no host
        yield Camera(pilot)


def launch(*overrides: str, config: Path = DEMO) -> Runner:
    return start_runner(choose(Request([config], overrides, fresh=True)))


def trained(*overrides: str, config: Path = DEMO) -> Runner:
    run = launch(*overrides, config=config)
    run.wait()
    return run


def send(run: Runner, words: str) -> None:
    run.send(parse_command(words.split(), "key"))


async def steered_run() -> Runner:
    """The rate is raised too far, and the run is rewound to go on with a better one."""
    run = launch("checkpoint.keep=8")
    async with dashboard(run) as camera:
        await camera.until(lambda: run.status().step >= 500)
        send(run, "save")
        await camera.until(lambda: run.status().answers)
        saved = run.status().answers[0].step
        send(run, "lr 300x")
        await camera.until(lambda: run.status().step >= saved + 250)
        for words in ("lr undo", f"rewind {saved}"):
            send(run, words)
        await camera.until(lambda: len(run.status().answers) == 4)
        await camera.until(lambda: run.status().step >= 900)
        send(run, "lr 0.5x")
        await camera.until(lambda: run.status().step >= 1050)
        for name, key in {"overview": "1", "charts": "2", "model": "4", "system": "5"}.items():
            await camera.shoot(name, key)
        await camera.pilot.press("2", "enter")
        await camera.pilot.click(offset=(WIDE[0] // 3, WIDE[1] // 2))
        await camera.shoot("zoom", "plus")
        await camera.pilot.resize_terminal(*SMALL)
        await camera.shoot("small", "1")
        await camera.shoot("checkpoints", "6")
        await camera.shoot("light", "1", "t")
        if run.ending is None:  # a fast machine has finished by now
            send(run, "quit")
        await camera.until(lambda: run.wait(0))
    return run


async def watched_script() -> None:
    Path("train.py").write_text(SCRIPT, encoding="utf-8")
    run = WatchedRun([sys.executable, "train.py"], lambda _: None)
    run.start(under_dashboard=True)
    async with dashboard(run, size=(120, 32)) as camera:
        for step, words in {450: "lr 0.3x", 600: "save"}.items():
            await camera.until(lambda step=step: run.status().step >= step)
            send(run, words)
        await camera.until(lambda: run.status().step >= 800)
        await camera.shoot("watched")
        send(run, "quit")
        await camera.until(lambda: run.wait(0))


async def sweep_and_start() -> None:
    """A sweep that is nearly through, among the runs that are there already."""
    edit_tags(RunFolder(Path("runs/demo/002").absolute()), ["baseline"])
    grid = [
        "optimizer.lr=1e-4,3e-4,1e-3,1e-2",
        "model.dropout=0.1,0.4,0.7",
        "train.epochs=12",
        "train.warmup_steps=50",
    ]
    command = [sys.executable, "-m", "tui_trainer", "sweep", shutil.copy(DEMO, "digits.yaml"), *grid]
    folder = RunFolder(Path("runs/demo-sweep/001").absolute())
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as sweep:
        try:
            async with dashboard(size=(100, 16)) as camera:
                await camera.until(
                    lambda: (tenth := read_snapshot(folder.member("trial", 10))) and tenth.step > 150
                )
                await asyncio.sleep(1)  # for the list's next look
                await camera.shoot("start", *["down"] * 4)
            async with dashboard(FolderLink(folder), size=SMALL) as camera:
                await camera.shoot("sweep", *["down"] * 5)
        finally:
            sweep.terminate()


async def gan() -> None:
    run = launch(config=ROOT / "configs/dcgan.yaml")
    async with dashboard(run) as camera:
        await camera.until(lambda: run.status().step >= 4600)
        await camera.shoot("turns", "n")
        await camera.until(lambda: run.wait(0))
        await camera.pilot.resize_terminal(180, 50)
        await camera.shoot("gan", "4", "v", "left")
    shutil.copy(max(run.folder.path.glob("images/*.png")), SCREENSHOTS / "gan.png")


async def main() -> None:
    first = await steered_run()
    others = [
        trained("train.epochs=25", "optimizer.lr=1e-3"),
        trained("train.epochs=25", "optimizer.lr=3e-4", "model.dropout=0.6"),
    ]
    async with dashboard(FolderLink(first.folder), [run.folder for run in others]) as camera:
        await camera.shoot("compare", "3")
    diverged = trained(config=ROOT / "configs/unstable.yaml")
    async with dashboard(FolderLink(diverged.folder), size=(110, 30)) as camera:
        await camera.shoot("diagnosis", "4")
    await sweep_and_start()
    writer = trained("train.steps=1000", "model.layers=2", config=ROOT / "configs/gpt.yaml")
    async with dashboard(FolderLink(writer.folder), size=SMALL) as camera:
        await camera.shoot("samples", "9", "left")
    await watched_script()


if __name__ == "__main__":
    SCREENSHOTS.mkdir(exist_ok=True)
    os.environ.pop("NO_COLOR", None)
    with tempfile.TemporaryDirectory() as home:
        project = Path(home).resolve() / "digits"
        project.mkdir()
        os.environ.update(HOME=str(project.parent), TERM="xterm-256color")
        os.chdir(project)
        asyncio.run(gan() if sys.argv[1:] == ["gan"] else main())
