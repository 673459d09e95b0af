"""Run folders made from events, and a way to drive the dashboard on them."""

import asyncio
import functools
import math
import random
import time
import zlib
from contextlib import asynccontextmanager

from hypothesis import settings
from textual.events import Paste

from tui_trainer.dashboard.app import Dashboard
from tui_trainer.dashboard.screens.run import RunScreen
from tui_trainer.errors import Refusal
from tui_trainer.run import events
from tui_trainer.run.files import FileLock
from tui_trainer.run.folder import FORMAT, Identity, RunFolder
from tui_trainer.run.journal import JournalReader, encode_events
from tui_trainer.run.status import Status, write_status

SEEDED = settings(derandomize=True, deadline=None, max_examples=200, database=None)
START = 1_800_000_000.0
STEPS_PER_EPOCH = 100
CONFIG = {
    "name": "digits",
    "seed": 0,
    "data.train._target_": "Digits",
    "data.batch_size": 64,
    "model._target_": "ConvNet",
    "loss._target_": "CrossEntropyLoss",
    "optimizer._target_": "AdamW",
    "optimizer.lr": 0.001,
    "train.epochs": 20,
    "train.clip_norm": None,
}


class FakeRun:
    """Writes a journal as the recorder would, and is a link to it. Commands wait for `answer`."""

    def __init__(self, path, config=CONFIG, *, attached=False, read_only=False, seed=0):
        path.mkdir(parents=True)
        self.folder, self.attached, self.read_only = RunFolder(path), attached, read_only
        self.snapshot = Status(name="digits", lr=1e-3)
        self.commands = []
        self.step = self.seq = self.segment = 0
        self._saved_at = {}
        self._random = random.Random(seed)
        identity = Identity(id="x", name="digits", created=START, seed=0, fingerprint="", config=config)
        self.folder.write_identity(identity)
        launch = {
            "launch": "a",
            "config_text": "",
            "command": [],
            "host": "gpu-box",
            "pid": 1,
            "versions": {},
        }
        self.emit(events.Launched(format=FORMAT, config=config, **launch))

    def status(self):
        return self.snapshot

    def events(self, kinds=None, offset=0):
        return JournalReader(self.folder, kinds, offset)

    def send(self, command):
        self.commands.append(command)

    @property
    def asked(self):
        return [str(command) for command in self.commands]

    def emit(self, *emitted):
        for event in emitted:
            self.seq += 1
            event.seq, event.segment, event.step = self.seq, self.segment, self.step
            self.snapshot.updated = event.time = START + self.step / 10
            self.snapshot.apply(event)
        with self.folder.journal.open("ab") as file:
            file.write(encode_events(emitted))
        return self

    def start(self, epochs=20):
        self.segment = 1
        plan = events.Plan(
            total_steps=epochs * STEPS_PER_EPOCH,
            total_epochs=epochs,
            steps_per_epoch=STEPS_PER_EPOCH,
            monitor="val/loss",
            modes={"loss": "min", "accuracy": "max"},
            device="cpu",
            precision="fp32",
        )
        segment = events.Segment(cause="start", parent=None, inherited=0, epoch=0)
        return self.emit(segment, plan, events.StateChanged(state="running"))

    def log(self, columns):
        count = len(next(iter(columns.values())))
        first, self.step = self.step + 1, self.step + count
        times = {"started": (first - 1) / 10, "ended": self.step / 10}
        epoch = (first - 1) // STEPS_PER_EPOCH + 1
        return self.emit(
            events.Scalars(first_step=first, epoch=epoch, samples=count, columns=columns, **times)
        )

    def evaluate(self, values, cause="schedule"):
        epoch = math.ceil(self.step / STEPS_PER_EPOCH)
        return self.emit(events.Evaluated(epoch=epoch, seconds=self.step / 10, cause=cause, values=values))

    def train(self, epochs, pace=1.0):
        """Curves that look like learning, with a checkpoint after each epoch."""
        for _ in range(epochs):
            steps = range(self.step + 1, self.step + STEPS_PER_EPOCH + 1)
            losses = [_loss(step * pace) * (0.7 + 0.6 * self._random.random()) for step in steps]
            rates = [1e-3 * self.snapshot.lr_factor * (1 - step / 2100) for step in steps]
            scores = [_accuracy(loss) for loss in losses]
            norms = [0.5 + loss * self._random.random() for loss in losses]
            self.log({"train/loss": losses, "train/accuracy": scores, "lr": rates, "grad_norm": norms})
            self._end_epoch(sum(losses) / len(losses), _loss(self.step * pace) + self.step / 9000, rates[-1])
        return self

    def _end_epoch(self, train, val, rate):
        epoch, status = self.step // STEPS_PER_EPOCH, self.snapshot
        scored = {"val/loss": val, "val/accuracy": _accuracy(val)}
        self.evaluate(scored)
        if status.best is None or val < status.best.value:
            self.emit(events.NewBest(epoch=epoch, name="val/loss", value=val))
        values = {"lr": rate, "train/loss": train, "train/accuracy": _accuracy(train), **scored}
        self.emit(events.EpochEnded(epoch=epoch, values=values, seconds=self.step / 10))
        self.save(val)
        status.lr, status.samples_per_second, status.steps_per_second = rate, 641.0, 10.0
        status.seconds_left = (status.total_steps - self.step) / 10

    def save(self, value=None, *, pinned=False):
        self._saved_at[self.step] = (self.segment, self.seq)
        self.folder.checkpoints.mkdir(exist_ok=True)
        self.folder.checkpoint(self.step).touch()
        epoch, seconds = self.step // STEPS_PER_EPOCH, self.step / 10
        info = events.CheckpointInfo(
            self.step, epoch, START + seconds, 1_250_000, True, pinned, None, value, seconds=seconds
        )
        return self.emit(events.Checkpoints(saved=[info], removed=[], best_step=None))

    def rewind(self, step, cause="rewind"):
        parent, inherited = self._saved_at[step]
        self.segment, self.step = self.segment + 1, step
        segment = events.Segment(
            cause=cause, parent=parent, inherited=inherited, epoch=step // STEPS_PER_EPOCH
        )
        undone = [saved for saved in self._saved_at if saved > step]
        return self.emit(segment, events.Checkpoints(saved=[], removed=undone, best_step=None))

    def steer(self, factor=1.0, settings=None):
        rest = {"rollbacks": 0, "rolled_back_to": None, "epoch": 0, "settled": True}
        return self.emit(events.Steered(factors=[factor], settings=settings or {}, **rest))

    def answer(self, text, *, ok=True):
        command = self.commands[-1]
        return self.emit(events.Answered(id=command.id, command=str(command), source="key", ok=ok, text=text))

    def turn(self, state, reason=""):
        self.emit(events.StateChanged(state=state, reason=reason))
        write_status(self.folder, self.snapshot)
        return self

    def go_live(self):
        """For readers of its folder, which would else miss its heartbeat. Returns the lock that it holds."""
        (lock := FileLock(self.folder.lock_file)).acquire(0)
        self.snapshot.host = ""
        self.turn("running")
        return lock

    def print(self, *lines):
        with self.folder.log.open("a") as file:
            file.writelines(f"{line}\n" for line in lines)
        return self


def _loss(step):
    return 0.12 + 2.2 / (1 + step / 90) ** 1.3


def _accuracy(loss):
    return 1 - min(loss / 2.9, 0.9)


def eventful_run(path):
    """A run to which a little of everything has happened."""
    run = FakeRun(path).start().train(5).train(2, pace=0.15).rewind(500).steer(0.5, {"train.clip_norm": 1.0})
    run.train(3).emit(events.Skipped(cause="loss", in_a_row=1))
    text = "NaN first appears in the output of features.2 (Conv2d), caused by sample 17"
    run.emit(events.Diagnosed(place="module", name="features.2", samples=[17], text=text, file="nan/801.pt"))
    for _ in range(4):
        run.train(1).emit(*_model_events(), events.Timing(data=4.2, compute=5.0, evaluation=0.6, saving=0.2))
    for index in range(60):
        gpu = events.GpuReading(
            0, "Test GPU", True, 55.0 + index % 7 * 5, 9 * 10**9, 24 * 10**9, 61.0, None, 350.0, 8 * 10**9
        )
        memory = {"memory_used": 21 * 10**9, "memory_total": 64 * 10**9, "process_memory": 3 * 10**9}
        memory |= {"process_peak": 5 * 10**9, "memory_limit": 64 * 10**9}
        disk = {"disk_free": None, "disk_total": None}
        run.emit(events.System(cpu_percent=40.0 + index % 9 * 3, cpu_count=16, gpus=[gpu], **memory, **disk))
    run.emit(
        events.Ranks(ranks=[events.RankReading(n, "gpu-box", 320.0 - 9 * n, 3 * 10**9, None) for n in (0, 1)])
    )
    story = "Once upon a time there was a small model.\nIt read " + "and read " * 12 + "until it could write."
    run.emit(
        events.Sample(name="samples/1", text=story, given=16), events.Sample(name="samples/2", text="Hello")
    )
    return run.print(
        "2026-12-25 10:00:01 INFO training on cpu, 20 epochs",
        "loading [/data/digits] from my own code",
        "2026-12-25 10:01:21 WARNING step 801 skipped: non-finite loss",
        "2026-12-25 10:02:00 ERROR could not save: no space left on device",
    )


def _model_events():
    modules = [
        events.ModuleInfo("", "ConvNet", 21_056, 320),
        events.ModuleInfo("features", "Sequential", 18_496, 320),
        events.ModuleInfo("features.0", "Conv2d", 0, 320),
        events.ModuleInfo("features.1", "ReLU", 0, 0),
        events.ModuleInfo("features.2", "Conv2d", 18_496, 0),
        events.ModuleInfo("head", "Linear", 2_560, 0),
    ]
    layers = [
        events.LayerReading(
            "features.1", activation_mean=0.0, activation_std=0.0, zero_share=1.0, flag="dead"
        ),
        events.LayerReading("features.2", 5.91, 0.0312, 1.2e-3, 0.21, 0.88, 0.0),
        events.LayerReading("head", 2.4, 0.27, 8e-4, -0.02, 3.1, 0.0),
    ]
    counts = [
        [33 if row == column else (row * column % 11 == 2) * 2 for column in range(10)] for row in range(10)
    ]
    pixels = bytes(value for y in range(8) for x in range(8) for value in (32 * x, 32 * y, 128))
    return (
        events.ModelSummary(modules=modules),
        events.LayerStats(layers=layers),
        events.Confusion(name="val/confusion", counts=counts),
        events.Image(
            name="samples", file="images/samples.png", width=8, height=8, preview=zlib.compress(pixels)
        ),
    )


class FakeHost:
    def __init__(self, next_run=None, *, refusal=None, no_detach=None):
        self.launched, self.fresh = [], []
        self.next_run, self._refusal, self._no_detach = next_run, refusal, no_detach

    def launch(self, target, *, fresh=False):
        self.launched.append(target)
        self.fresh.append(fresh)
        if self._refusal:
            raise Refusal(self._refusal)
        return self.next_run

    def detach_refusal(self):
        return self._no_detach


class WatchedKeys(asyncio.Queue):
    """In place of the app's own queue, to know when it has dealt with every key."""

    awaited = False

    async def get(self):
        self.awaited = True
        try:
            return await super().get()
        finally:
            self.awaited = False


class User:
    """Textual's pilot, and eyes on the screen."""

    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def strips(self):
        return self.app.rows()

    @property
    def text(self):
        return "\n".join(strip.text.rstrip() for strip in self.strips)

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.until_heard()

    async def paste(self, text):
        self.app.post_message(Paste(text))
        await self.until_heard()

    async def until_heard(self):
        def heard():
            return self.app._keys.awaited and self.app._keys.empty() and not self.app.message_queue_size

        await self.until(lambda: heard() or self.app.return_code is not None, "the keys to be taken")

    def burst(self, *keys):
        for key in keys:
            self.app.simulate_key(key)

    async def until(self, condition, what="the condition"):
        deadline, pause = time.monotonic() + 60, 0.008
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain for {what}:\n{self.text}"
            if self.app.is_running and hasattr(screen := self.app.screen_stack[-1], "redraw"):
                screen.call_later(screen.redraw)  # in place of waiting for the clock
            await asyncio.sleep(min(pause := pause * 1.3, 0.2))

    async def sees(self, text):
        await self.until(lambda: text in self.text, repr(text))

    async def no_longer_sees(self, text):
        await self.until(lambda: text not in self.text, f"{text!r} to go")

    async def settled(self):
        """The screen once nothing is left to draw."""
        seen = []

        def still():
            view = getattr(self.app.screen, "view", not isinstance(self.app.screen, RunScreen))
            busy = not view or getattr(view, "drawing", False) or self.app.awaits_layout
            seen.append(len(seen) if busy else self.text)
            return seen[-3:] == [seen[-1]] * 3

        await self.until(still, "the screen to settle")
        return seen[-1]

    async def click(self, text):
        await self.sees(text)
        row, line = next((row, line) for row, line in enumerate(self.text.split("\n")) if text in line)
        await self.pilot.click(offset=(line.index(text), row))
        await self.until_heard()


@asynccontextmanager
async def dashboard(link, others=(), *, host=None, size=(80, 24), typed_ahead=(), **options):
    app = Dashboard(host or FakeHost(), link, others, **options)
    app._keys = WatchedKeys()
    async with app.run_test(size=size) as pilot:
        user = User(pilot)
        user.burst(*typed_ahead)
        await user.until_heard()
        yield user


def piloted(test):
    """Lets pytest run a coroutine."""
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))
