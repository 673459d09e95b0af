"""Data sets that open files, start processes or raise StopIteration, with loader workers and without."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from contextlib import closing

import pytest
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from tests.callbacks.tools import ours
from tests.engine.plain import plain_job
from tests.support.parts import points
from tests.support.training import assert_identical, train
from tui_trainer.engine.data import workers

SAMPLES = list(points())


def lookup(index):
    return SAMPLES[next(known for known in range(9) if known == index)]


class Indexed(Dataset):
    def __init__(self, fetch=SAMPLES.__getitem__):
        self.fetch = fetch

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return self.fetch(index)


class Mapping(IterableDataset):
    def __init__(self, fetch=SAMPLES.__getitem__):
        self.fetch = fetch

    def __iter__(self):
        return map(self.fetch, range(len(SAMPLES)))


def whole_batches_only(samples):
    return default_collate(next(batch for batch in [samples] if len(batch) == 4))


STOPPING = {
    "data set": lambda workers: {"dataset": Indexed(lookup)},
    "collate": lambda workers: {"dataset": Indexed(), "collate": whole_batches_only},
    "stream": lambda workers: {"dataset": Mapping(lookup)},
    "stream's collate": lambda workers: {"dataset": Mapping(), "collate": whole_batches_only},
    "sampler": lambda workers: {"dataset": Indexed(), "sampler": Mapping(lambda n: lookup(n) and n)},
    "loader": lambda workers: {"dataset": DataLoader(Indexed(lookup), 4, num_workers=workers)},
    "loader's collate": lambda workers: {
        "dataset": DataLoader(Mapping(), 4, num_workers=workers, collate_fn=whole_batches_only)
    },
}


@pytest.mark.parametrize(
    ("split", "count"),
    [("train", 0), ("val", 0), ("val", 1), pytest.param("train", 1, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("parts", STOPPING.values(), ids=STOPPING)
def test_stop_iteration_from_the_users_code_is_an_error(parts, split, count):
    parts = parts(count)
    data = {"val": parts} if split == "val" else {"train": parts.pop("dataset"), **parts}
    assert "StopIteration" in train(plain_job(data=data | {"workers": count})[0], code=1).ending.reason


def test_an_iterator_may_end_itself_by_stop_iteration():
    class Counting(IterableDataset):
        def __iter__(self):
            self.rest = iter(SAMPLES)
            return self

        def __next__(self):
            return self.read()

        def read(self):
            return next(self.rest)

    assert_identical(train(plain_job(data={"train": Counting()})[0]), train(plain_job()[0]))


class Opening:
    """Reads from a file that it opens at first use, and which two processes must not share."""

    opened_by = None

    def __call__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return SAMPLES[index]


class Peek:
    def start(self, run):
        run.example_batch()

    def epoch_end(self, run):
        run.data_changed()


@pytest.mark.parametrize(
    ("kind", "sampler"), [(Indexed, "Balanced"), pytest.param(Mapping, None, marks=pytest.mark.slow)]
)
def test_with_workers_the_trainers_own_process_reads_no_sample(kind, sampler):
    def job(workers):
        dataset = kind(Opening())
        config, _ = plain_job(
            data={"train": dataset, "val": dataset, "sampler": sampler, "workers": workers},
            train={"epochs": 2},
            model=ours("LazyLinear", out_features=3),
            callbacks={"peek": Peek()},
            evaluation={"quick_every_steps": 4},
        )
        return config

    train(first := job(1), run_dir="run", at={5: "quit"}, code=75)
    resumed = train(second := job(1), run_dir="run")
    assert first["data"]["train"].fetch.opened_by is second["data"]["train"].fetch.opened_by is None
    assert not multiprocessing.active_children()
    assert_identical(resumed, train(job(0), run_dir="alone"))


def test_quick_evaluations_share_one_worker(tmp_path):
    def noting(index):
        (tmp_path / f"read-by-{os.getpid()}").touch()
        return SAMPLES[index]

    data, evaluation = {"val": Indexed(noting), "workers": 1}, {"quick_every_steps": 1}
    train(plain_job(data=data, evaluation=evaluation, train={"epochs": 1})[0])
    assert len(list(tmp_path.glob("read-by-*"))) == 2  # the other serves the whole evaluation


def with_processes(index):
    if index == 0:
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        forked.start()
        forked.terminate()
        forked.join()
        with subprocess.Popen(["sleep", "20"]) as program:
            program.terminate()
        assert forked.exitcode == program.returncode == -signal.SIGTERM
    return SAMPLES[index]


class StartsProcesses(IterableDataset):
    def __iter__(self):
        with_processes(0)
        return iter(SAMPLES)


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("dataset", [Indexed(with_processes), StartsProcesses()])
def test_a_data_set_can_start_processes_and_end_them(dataset, count):
    config, _ = plain_job(data={"train": dataset, "workers": count}, train={"epochs": 1})
    assert train(config).status.step == 6


def test_a_worker_outlasts_the_signals_that_make_the_trainer_save():
    def signalled():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            os.kill(os.getpid(), number)
        return os.getpid()

    assert workers.call(signalled) != os.getpid()


# These fail when torch changes the private parts that workers.py uses.


def test_closing_kills_a_busy_worker_rather_than_ask_it():
    batches = workers.mapped(Indexed(lambda seconds: time.sleep(seconds)), [0, 600], 1, False)
    next(batches)
    (worker,) = multiprocessing.active_children()
    batches.close()
    assert worker.exitcode in (0, -signal.SIGKILL)


def test_it_is_known_when_a_stream_ends_within_a_batch():
    batches = workers.Batches(DataLoader(Mapping(), 12))
    assert [next(batches) and batches.ran_out for _ in range(2)] == [False, True]


def test_a_loader_that_works_on_its_batches_gets_them_as_they_were_collated():
    class Filtering(DataLoader):  # as torch_geometric's NeighborLoader is
        def _get_iterator(self):
            return ([inputs, labels.long()] for inputs, labels in super()._get_iterator())

    assert_identical(train(plain_job(data={"train": Filtering(SAMPLES, 4)})[0]), train(plain_job()[0]))


def test_a_loaders_persistent_workers_are_not_reused():
    loader = DataLoader(Indexed(lambda _: os.getpid()), None, num_workers=1, persistent_workers=True)
    theirs = next(iter(loader))
    with closing(workers.Batches(workers.prepared(loader))) as batches:
        assert next(batches) != theirs
    assert next(iter(loader)) == theirs


def test_a_worker_that_dies_while_it_hands_over_a_batch_is_named_as_the_cause(monkeypatch):
    with closing(workers.mapped(Indexed(lambda seconds: time.sleep(seconds)), [600], 1, False)) as batches:
        (worker,) = multiprocessing.active_children()

        def broken(timeout):
            threading.Timer(0.05, worker.kill).start()  # its connection breaks before it is seen to be dead
            raise ConnectionResetError

        monkeypatch.setattr(batches._iterator._data_queue, "get", broken)
        handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's does not reach the engine's thread
        with pytest.raises(RuntimeError, match=rf"pid.* {worker.pid}\) exited unexpectedly"):
            next(batches)
    signal.signal(signal.SIGCHLD, handler)
