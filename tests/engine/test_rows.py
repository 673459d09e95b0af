"""What a run that counts in steps shows, and the rates of its groups."""

import csv
import re

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.callbacks.tools import assert_resumes_exactly, near
from tests.engine.plain import batches, plain_job, sgd
from tests.support.training import Trained, part, small_job, train
from tui_trainer.dashboard.data.history import History
from tui_trainer.run.events import Scalars, Scored
from tui_trainer.run.journal import surviving_events
from tui_trainer.run.read.reader import FolderReader

BY_STEPS = {"train": {"steps": 14}, "evaluation": {"every_steps": 4}}  # an epoch has six


def scored(run):
    return [(row.step, row.values, row.best) for row in surviving_events(run.folder.journal, [Scored])]


def table(run):
    (history := History(FolderReader(run.folder))).read(float("inf"))
    return [(row.step, row.epoch, row.values) for row in history.facts.rows]


def test_each_evaluation_has_a_row_with_trainings_means_since_the_last():
    config, model = plain_job(**BY_STEPS)
    config["data"]["val"] = part("points", count=10, seed=1)
    run, optimizer, losses = train(config), sgd(model), []
    for inputs, labels in [*batches()] * 3:
        optimizer.zero_grad()
        (loss := cross_entropy(model(inputs), labels)).backward()
        optimizer.step()
        losses.append([loss.item()] * len(labels))
    means = [torch.tensor(sum(losses[a:b], [])).mean().item() for a, b in [(0, 4), (4, 8), (8, 12), (12, 14)]]  # noqa: RUF017
    rows, val = scored(run), run.values("val/loss")
    assert [values["train/loss"] for _, values, _ in rows] == near(means)
    assert {step: values["val/loss"] for step, values, _ in rows} == val
    assert [best for *_, best in rows] == [val[step] == min(val[s] for s in val if s <= step) for step in val]
    assert re.search(r"INFO step 4  lr 0\.1  train/loss .* val/loss .* samples/s  best\n", run.log)
    with run.folder.epochs.open() as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["6", "12", "14"]
    shown = [(step, epoch, values.get("val/loss")) for step, epoch, values in table(run)]
    assert shown == [
        (4, None, val[4]),
        (6, 1, None),
        (8, None, val[8]),
        (12, 2, val[12]),
        (14, None, val[14]),
    ]


def test_the_rows_are_the_same_after_a_resume_a_rewind_and_a_raised_limit():
    config = small_job(**BY_STEPS)
    whole = assert_resumes_exactly(config, stops=(3, 4, 9))
    rewound = train(config, run_dir="rewound", at={3: "save", 13: "rewind 3"})
    for steps in (5, 8, 14):
        raised = train(config, f"train.steps={steps}", run_dir="raised")
    for run in (Trained("broken"), rewound, raised):
        assert (scored(run), table(run)) == (scored(whole), table(whole))


def test_a_journal_without_such_rows_still_shows_its_evaluations():
    run = train(small_job(**BY_STEPS))
    lines = run.folder.journal.read_text().splitlines(keepends=True)
    run.folder.journal.write_text("".join(line.replace('"scored"', '"unheard_of"') for line in lines))
    shown = {step: values["val/loss"] for step, _, values in table(run) if "val/loss" in values}
    assert shown == run.values("val/loss")


def test_without_a_validation_set_a_row_shows_what_the_monitor_judged():
    run = train(small_job(**BY_STEPS), "data.val=null")
    rows = {step: values["train/loss"] for step, values, _ in scored(run)}
    assert list(rows) == [4, 8, 12, 14] and rows[run.status.best.step] == run.status.best.value


@pytest.mark.parametrize(
    ("shape", "weight", "tokens"), [((5,), None, 24), ((), [2.0] * 3, 0), ((2, 2), None, 0)]
)
def test_tokens_are_counted_but_not_pixels_or_the_weights_of_classes(shape, weight, tokens):
    labels = torch.zeros(6, *shape, dtype=torch.long)
    if tokens:
        labels[:, 0] = -100
    data = {"train": torch.utils.data.TensorDataset(torch.ones(6, 3, *shape), labels), "batch_size": 3}
    loss = torch.nn.CrossEntropyLoss(weight and torch.tensor(weight))
    run = train(
        small_job(data=data, model=torch.nn.PReLU(), loss=loss, train={"epochs": 1}),
        "evaluation.every_steps=2",
    )
    assert sum(block.tokens for block in run.events(Scalars)) == tokens
    (row,) = run.events(Scored)
    assert row.samples_per_second == pytest.approx(6 / run.events(Scalars)[-1].ended, rel=0.5)
    assert (row.tokens_per_second or 0) == pytest.approx(row.samples_per_second * tokens / 6)


def thirds(params, lr, names):
    parts = [list(params)[start::3] for start in range(3)]
    pairs = enumerate(zip(parts, names, strict=True), 1)
    return torch.optim.SGD(
        [{"params": own, "lr": lr * n} | ({"name": name} if name else {}) for n, (own, name) in pairs], lr
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {}),
        ({"groups": {"flat": {"ndim": 1, "weight_decay": 0}}}, {}),
        ({"groups": {"head": {"match": "4.*", "lr_scale": 3}}}, {"lr/0": 0.01, "lr/head": 0.03}),
        (
            {"optimizer": {"_target_": thirds, "lr": 0.01, "names": ["a", None, "a"]}},
            {"lr/a": 0.01, "lr/1": 0.02, "lr/a_2": 0.03},
        ),
    ],
)
def test_each_groups_rate_is_logged_where_they_differ(keys, expected):
    run = train(small_job(**keys, train={"steps": 4, "warmup_steps": 2}), at={3: "lr 0.5x"})
    assert {row.name for row in run.history() if row.name.startswith("lr/")} == expected.keys()
    for name, rate in (expected | {"lr": 0.01}).items():
        assert list(run.values(name).values()) == pytest.approx([rate / 2, rate, rate, rate / 2])


def test_rates_that_meet_are_still_logged_also_after_a_resume():
    scheduler = {"_target_": "CosineAnnealingLR", "T_max": 2}
    run = assert_resumes_exactly(
        small_job(groups={"head": {"match": "4.*", "lr": 0.1}}, scheduler=scheduler), stops=[13]
    )
    assert run.values("lr/head")[18] == run.values("lr/0")[18] == 0


def test_the_last_row_has_its_rates_also_where_an_epoch_ends_with_the_run():
    config = small_job(train={"steps": 6}, evaluation={"every_steps": 4})
    run = train(config | {"groups": {"bias": {"ndim": 1, "lr_scale": 0.5}}})
    step, values, _ = scored(run)[-1]
    assert (step, values["lr"], values["lr/bias"]) == (6, run.values("lr")[6], run.values("lr/bias")[6])
