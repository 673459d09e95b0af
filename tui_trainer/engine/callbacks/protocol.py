"""The callback protocol, and what a callback may see and do."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tui_trainer.config import Config
from tui_trainer.engine.callbacks.images import store_image
from tui_trainer.engine.checkpoints.file import write_tensors
from tui_trainer.engine.checkpoints.snapshot import completed, restored, snapshot
from tui_trainer.engine.checkpoints.weights import find_weights
from tui_trainer.engine.compute.modes import evaluating
from tui_trainer.engine.compute.shards import is_sharded
from tui_trainer.engine.data.sets import Data, make_feed
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.forward import BatchResult, Context
from tui_trainer.engine.optim.learner import Learner, at_eval_point, named
from tui_trainer.engine.optim.optimizers import Selection, parameters_of
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.task import Task
from tui_trainer.nested import named_tensors
from tui_trainer.run.commands import parse_command, parse_rate
from tui_trainer.run.events import Sample
from tui_trainer.run.text import printable

T = TypeVar("T")

_LONGEST_SAMPLE = 100_000  # characters: each reader of the run has to get past its line of the journal


@dataclasses.dataclass(eq=False, repr=False)
class Run:
    """The run, as every method of a callback receives it. What begins with `_` is the trainer's own."""

    _env: Environment
    _config: Config
    _task: Task
    _learners: list[Learner]  # empty during `setup`
    _data: Data
    _progress: Progress
    _fresh: bool

    def __post_init__(self) -> None:
        self.callback_name = ""  # the receiving callback's key under `callbacks`
        self._logged: dict[str, float] = {}  # one for all callbacks
        self._models: Callable[[], Mapping[str, nn.Module]] = dict
        data = self._data
        self._split_length = len(data.whole) if data.train.dataset is not data.whole else None

    def _for(self, callback_name: str) -> "Run":
        own = copy.copy(self)
        own.callback_name = callback_name
        return own

    def _error(self, text: str) -> Exception:
        return self._config.error(f"callbacks.{self.callback_name}", text)

    @property
    def step(self) -> int:
        """The step under way, from 1. Between steps the last one, and 0 before the first."""
        return self._progress.current_step

    @property
    def epoch(self) -> int:
        """The epoch that `step` belongs to, from 1."""
        return self._progress.current_epoch

    @property
    def turn(self) -> str | None:
        """With `turns`, the one under way: in `around_step`, `after_batch` and `before_update`."""
        return self._progress.turn

    @property
    def fresh(self) -> bool:
        """False if this launch continues from a checkpoint."""
        return self._fresh

    @property
    def model(self) -> nn.Module:
        """Neither compiled nor wrapped."""
        return self._task.model

    @property
    def models(self) -> Mapping[str, nn.Module]:
        """The callbacks' further models, such as an average, by name. Not yet there in `setup`."""
        return self._models()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """With `turns`, the first one's. Not yet there in `setup`."""
        return self._learner.optimizer

    @property
    def _learner(self) -> Learner:
        if not self._learners:
            raise self._error("the optimizer is built after `setup`; use it from `start` on")
        return self._learners[0]

    @property
    def dataset(self) -> Any:
        """`data.train`, whole. Call `data_changed` after changing it."""
        return self._data.whole

    @property
    def device(self) -> torch.device:
        return self._env.hardware.device

    @property
    def run_dir(self) -> Path:
        return self._env.folder.path

    @property
    def rank(self) -> int:
        return self._env.ranks.rank

    @property
    def ranks(self) -> int:
        return self._env.ranks.size

    def gather(self, value: T) -> list[T]:
        """Each rank's value. All ranks must call it together, which rules out `after_batch`."""
        return self._env.ranks.gather(value)

    def parameters(
        self, match: Sequence[str] = (), types: Sequence[str] = (), ndim: Sequence[int] = ()
    ) -> dict[str, Tensor]:
        """The model's, by name, picked as a parameter group picks them."""
        selection = Selection(match, types, ndim)
        return {named.name: named.parameter for named in parameters_of(self.model) if selection.takes(named)}

    def example_batch(self) -> Any:
        """The training set's first batch, on the device. Training's position in the data stays."""
        return self._env.hardware.place_batch(self._data.train.first_batch())

    def batches(self, dataset: Any, passes: int = 1) -> Iterator[Any]:
        """A data set, shuffled and with `data.collate`, on the device. Each rank gets all of it."""
        train = self._data.train.options
        options = dataclasses.replace(
            train,
            key=f"callbacks.{self.callback_name}",
            batch_size=train.batch_size and train.batch_size * train.ranks,
            collate=self._data.collate,
            sampler=None,
            batch_sampler=None,
            rank=0,
            ranks=1,
        )
        with contextlib.closing(make_feed(dataset, options, self.warn)) as feed:
            for _ in range(passes):
                for draw in feed:
                    yield self._env.hardware.place_batch(draw.batch)
                feed.next_pass()

    @contextlib.contextmanager
    def evaluating(self, module: nn.Module | None = None) -> Iterator[None]:
        """The model as evaluation has it, or another module in eval mode. Modes and buffers come back."""
        learners, module = (self._learners, self.model) if module is None else ([], module)
        whole = self._task.wrapper.gathered() if module is self.model else contextlib.nullcontext()
        with at_eval_point(learners), whole, evaluating(module):
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        """A context with the run's `precision`, as a forward pass has it."""
        return self._env.hardware.autocast()

    def evaluate(self, batch: Any) -> BatchResult:
        """One batch through the model and the loss, as in evaluation. Nothing is logged."""
        with at_eval_point(self._learners):
            return self._task.evaluate(batch)

    def read_weights(self, path: str | Path, which: str | None = None) -> tuple[dict[str, Any], str]:
        """The state dict in a run, a checkpoint or another file, and words that name it. No code is run."""
        weights = find_weights(Path(path), which, bare=True)
        state = completed(restored(weights.state), self.model, strict=False)
        return state, f"{weights.folder} ({weights})" if weights.folder else str(path)

    def save(self, name: str, state: Any) -> None:
        """Writes a file of the run's folder, whole or not at all, for `torch.load`. Only rank 0 does."""
        self._refuse_shards(name, state)
        if self.rank == 0:
            try:
                (file := self.run_dir / name).parent.mkdir(parents=True, exist_ok=True)
                write_tensors(file, snapshot(state))
            except OSError as error:
                self.warn(f"{file} was not saved: {error.strerror}")

    def log(self, name: str, value: Any) -> None:
        """Record a number under exactly this name, at the current step."""
        self._refuse_shards(name, value)
        self._logged[name] = float(value.detach() if isinstance(value, Tensor) else value)

    def _refuse_shards(self, name: str, value: Any) -> None:
        if self._env.ranks.shards and any(is_sharded(tensor) for _, tensor in named_tensors(value)):
            raise self._error(f"{name} is only this rank's part; call its `full_tensor()` on all ranks")

    def log_text(self, text: str) -> None:
        self._env.reporter.say(str(text))

    def warn(self, text: str) -> None:
        self._env.reporter.say(str(text), "warning")

    def log_sample(self, name: str, text: str, prompt: str = "") -> None:
        """Record generated text at the current step. A `prompt` is shown before it, dimmed."""
        whole = f"{prompt}{text}"
        if (more := len(whole) - _LONGEST_SAMPLE) > 0:
            whole = f"{whole[:_LONGEST_SAMPLE]}\n[and {more:,} more characters]"
        self._env.reporter.emit(Sample(name=printable(str(name)), text=whole, given=len(prompt)), self.step)

    def log_image(self, name: str, image: Any) -> None:
        """HxW, CxHxW or HxWxC, as floats in 0..1 or as bytes."""
        if self.rank == 0:
            try:
                self._env.reporter.emit(store_image(self._env.folder, name, self.step, image), self.step)
            except OSError as error:
                self.warn(f"the image {name} was not saved: {error.strerror}")

    def data_changed(self) -> None:
        """Drops prefetched batches before the next step. A new length takes effect with the next pass."""
        if self._split_length is not None and len(self._data.whole) != self._split_length:
            raise self._error(
                "it changed the length of data.train, of which a share or a fold is held out by position. "
                "Give data.val a data set of its own, and use no folds"
            )
        self._data.mark_changed(self.callback_name)

    def send(self, *words: str) -> None:
        """A command as `ctl` takes it, such as `send("lr", "0.5x")`. It is carried out after this step.

        With several ranks any one may send it, and it may take a step longer. `lr` must come from all.
        """
        command = parse_command(words, "callback")
        if command.action != "lr" or words[-1] == "undo":
            self._env.inbox.post(command)
            return
        # After a crash or a rewind the callback sends this again, so it must be undone with the weights.
        self._env.inbox.expect_of_all(command)
        number, is_factor = parse_rate(words[-1])
        learners = named(self._learners or [self._learner], *words[1:-1])
        if len(learners) > 1 and not is_factor:
            raise self._error(f'say which turn gets this rate, as in send("lr", "{learners[0].turn}", ...)')
        for learner in learners:
            learner.rate.script(number, is_factor)
        rates = (f"the rate{one.suffix} is now {one.rate.at(self.step + 1):.3g}" for one in learners)
        self._env.reporter.answer(command, ", ".join(rates), step=self.step)


class Callback:
    """Define the methods that you need. Deriving from this class is optional.

    A callback with `state_dict` and `load_state_dict` is checkpointed. The random generators are seeded
    before each call, alike on all ranks, so what a callback draws is repeatable and changes no other draw.
    `stop.wait_for` reads its `done` attribute.
    """

    def setup(self, run: Run) -> None:
        """At each launch, once data and model are built, and before the optimizer is."""

    def start(self, run: Run) -> None:
        """Before a launch's first step, with any saved state loaded; and again after each rewind."""

    def epoch_start(self, run: Run) -> None:
        """Before an epoch's first batch is drawn."""

    def around_step(self, run: Run) -> AbstractContextManager[Any]:
        """A context around the forward and backward passes of one step, or of each of its turns."""
        return contextlib.nullcontext()

    def after_batch(
        self, run: Run, batch: Any, result: BatchResult, context: Context
    ) -> Mapping[str, Any] | None:
        """In training, and in the live model's evaluation.

        Returned scalars are averaged like the loss, as `SPLIT/KEY`.
        """
        return None

    def before_update(self, run: Run) -> None:
        """The gradients are finite, unscaled and not yet clipped. With `turns` it is called for each."""

    def step_end(self, run: Run, applied: bool) -> None:
        """`applied` is False if the update was skipped."""

    def epoch_end(self, run: Run) -> None:
        """After an epoch's last step, before its evaluation."""

    def models(self) -> Mapping[str, nn.Module]:
        """Further models to evaluate, save and export beside the live one, by name."""
        return {}

    def finish(self, run: Run) -> None:
        """The final weights are in the model, and the test set is still to be scored."""
