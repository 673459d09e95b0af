"""Models that return their loss, as Hugging Face's do. `test_hugging_face.py` has the real ones."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.training import small_job, train


def sentences(lengths=(6, 2, 5, 0, 0, 3, 6)):
    tokens = torch.randint(5, (len(lengths), 6), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(6) >= length, -100)}
        for row, length in zip(tokens, lengths, strict=True)
    ]


@dataclass
class CausalLMOutput:
    loss: torch.Tensor
    logits: torch.Tensor


def next_token_loss(logits, labels):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Tokens(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.table = form, nn.Embedding(5, 8)

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        if self.form == "causal":
            return CausalLMOutput(None if labels is None else next_token_loss(logits, labels), logits)
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        if self.form == "counted":
            return {"loss": loss.nan_to_num(), "count": (labels >= 0).sum()}
        return {"loss": loss, "logits": logits} if self.form == "dict" else (loss, logits)


def job(form, batch_size=1, accumulate=1, **keys):
    data = {"train": sentences, "val": sentences}
    data = {name: {"_target_": made} for name, made in data.items()} | {"batch_size": batch_size}
    model = {"_target_": Tokens, "form": form}
    settings = {
        "loss": None,
        "metrics": [],
        "precision": "fp64",
        "train": {"epochs": 1, "accumulate": accumulate},
    }
    return small_job(data=data, model=model, **settings | keys)


@pytest.mark.parametrize("form", ["causal", "dict", "tuple", "counted"])
def test_means_are_over_tokens(form):
    run = train(job(form))
    model = Tokens(form).double()
    model.load_state_dict(run.weights())
    whole = model(**torch.utils.data.default_collate(sentences()))
    expected = whole.loss if form == "causal" else whole[0 if form == "tuple" else "loss"]
    assert run.values("val/loss") == {7: pytest.approx(expected.item(), rel=1e-12)}
    assert run.status.skipped_steps == 0  # two batches are nothing but padding


def test_accuracy_compares_each_score_with_the_next_token():
    run = train(job("causal", batch_size=2, metrics=["accuracy"]))
    batch = torch.utils.data.default_collate(sentences())
    guesses, labels = (
        run.weights()["table.weight"][batch["input_ids"]].argmax(-1)[:, :-1],
        batch["labels"][:, 1:],
    )
    assert run.values("val/accuracy") == {4: (guesses == labels).sum().item() / (labels >= 0).sum().item()}


def test_accumulated_batches_equal_one_batch():
    one, parts = train(job("causal", 7), run_dir="one"), train(job("causal", 1, 7), run_dir="parts")
    torch.testing.assert_close(one.weights(), parts.weights(), rtol=1e-9, atol=1e-12)


def test_missing_labels_are_named():
    unlabelled = [{"input_ids": sample["input_ids"]} for sample in sentences()]
    config = job("causal") | {"data": {"train": {"_target_": lambda: unlabelled}}}
    assert "needs `labels` in the batch" in train(config, code=2).ending.reason


def test_scores_are_not_taken_for_a_loss():
    assert "did not return a loss" in train(small_job(loss=None), code=2).ending.reason


def test_flat_labels_with_padding_are_averaged_over_those_that_count():
    inputs = torch.randn(10, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    labels = torch.tensor([0, 1, 2, -100, -100, -100, -100, 2, 1, 0])
    dataset = torch.utils.data.TensorDataset(inputs, labels)
    data = {"train": dataset, "val": dataset, "batch_size": 3, "shuffle": False}
    model = {"_target_": "Linear", "in_features": 4, "out_features": 3}
    run = train(small_job(data=data, model=model, precision="fp64"))
    expected = functional.cross_entropy(functional.linear(inputs, **run.weights()), labels)
    assert run.values("val/loss")[12] == pytest.approx(expected.item(), rel=1e-12)
    assert run.status.skipped_steps == 0
