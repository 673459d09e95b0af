import csv
import importlib.util
import math
from pathlib import Path

import pytest
import torch

from tests.support.training import assert_identical, small_job, train
from tui_trainer import load
from tui_trainer.cli.main import run_command
from tui_trainer.config import load_config
from tui_trainer.launch.builders import make_builder
from tui_trainer.run.events import Sample

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="`make test-slow` installs it"),
]
ROOT = Path(__file__).parents[2]
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def sentences(per_token=True):
    """Padded at the end, as a tokenizer returns them."""
    from transformers import BatchEncoding

    tokens = torch.randint(1, 20, (7, 6), generator=torch.Generator().manual_seed(0))
    masks = (torch.arange(6) < torch.tensor([6, 2, 5, 3, 6, 4, 2])[:, None]).long()
    labels = tokens.masked_fill(masks == 0, -100) if per_token else tokens[:, 0] % 2
    return [
        BatchEncoding({"input_ids": row * mask, "attention_mask": mask, "labels": label})
        for row, mask, label in zip(tokens, masks, labels, strict=True)
    ]


def tiny(kind, **options):
    import transformers

    model = getattr(transformers, kind)
    return model(model.config_class(**SIZES, **options))


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "GPT2LMHeadModel"},
        {"kind": "LlamaForCausalLM", "intermediate_size": 8},
        {"kind": "BertForMaskedLM", "intermediate_size": 8},
        {"kind": "BertForSequenceClassification", "intermediate_size": 8},
        {
            "kind": "T5ForConditionalGeneration",
            "d_ff": 8,
            "num_decoder_layers": 1,
            "decoder_start_token_id": 0,
        },
    ],
    ids=lambda model: model["kind"],
)
def test_a_model_needs_no_step_and_its_mean_is_that_of_one_big_batch(model):
    dataset = {"_target_": sentences, "per_token": "Classification" not in model["kind"]}
    data = {"train": dataset, "val": dataset, "batch_size": 2}
    config = small_job(data=data, model={"_target_": tiny, **model}, loss=None)
    run = train(config, run_dir="whole")
    bare = tiny(**model).eval()
    bare.load_state_dict(run.weights())
    expected = bare(**torch.utils.data.default_collate(sentences(dataset["per_token"]))).loss.item()
    assert run.values("val/loss")[12] == pytest.approx(expected, rel=1e-5)
    train(config, run_dir="pieces", at={5: "quit"}, code=75)
    assert_identical(run, train(config, run_dir="pieces"))


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "GPT2LMHeadModel"},  # it returns a cache, and has tied weights
        {"kind": "BertForSequenceClassification", "intermediate_size": 8},
        {"kind": "T5ForConditionalGeneration", "d_ff": 8, "decoder_start_token_id": 0},
    ],
    ids=lambda model: model["kind"],
)
def test_predict_gives_the_loaded_models_logits(model):
    dataset = {"_target_": f"{__file__}:sentences", "per_token": "Classification" not in model["kind"]}
    data = {"train": dataset, "val": dataset, "batch_size": 7}
    train(small_job(data=data, model={"_target_": f"{__file__}:tiny", **model}, loss=None), run_dir="run")
    batch = torch.utils.data.default_collate(sentences(dataset["per_token"]))
    assert run_command(["predict", "run", "out.pt", "evaluation.batch_size=3"]) == 0
    expected = {"output": load("run")(**batch).logits, "target": batch["labels"]}
    torch.testing.assert_close(torch.load("out.pt", weights_only=True), expected)


def test_a_collator_pads_each_batch():
    tokenizer = {
        "_target_": "transformers.AutoTokenizer.from_pretrained",
        "_args_": ["distilbert/distilgpt2"],
        "pad_token": "!",  # the token 0
    }
    samples = [{"input_ids": list(range(1, length)), "label": length % 2} for length in range(2, 9)]
    dataset = {"_target_": lambda: samples}
    collate = {"_target_": "transformers.DataCollatorWithPadding", "tokenizer": {"_ref_": "vars.tokenizer"}}
    data = {"train": dataset, "val": dataset, "batch_size": 3, "collate": collate}
    model = {"kind": "BertForSequenceClassification", "intermediate_size": 8}
    run = train(
        small_job(vars={"tokenizer": tokenizer}, data=data, model={"_target_": tiny, **model}, loss=None)
    )
    bare = tiny(**model).eval()
    bare.load_state_dict(run.weights())
    alone = [bare(torch.tensor([one["input_ids"]]), labels=torch.tensor([one["label"]])) for one in samples]
    assert run.values("val/loss")[9] == pytest.approx(sum(one.loss.item() for one in alone) / 7, rel=1e-5)


@pytest.mark.timeout(900)
def test_distilgpt2_learns_our_docs(cli):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = (ROOT / "docs/config.md").read_text(encoding="utf-8")[:5000]
    Path("my notes.txt").write_text(text, encoding="utf-8")
    short = ["vars.corpus.block_size=64", "data.batch_size=2", "train.epochs=1"]
    process = cli.start(
        ROOT / "configs/finetune_lm.yaml", "vars.text=my notes.txt", *short, "--run-dir", "run"
    )
    output = process.communicate()
    assert process.returncode == 0, output
    cli.run("export", "run", "history.csv")
    with Path("history.csv").open() as file:
        before, after = (
            float(row["value"]) for row in csv.DictReader(file) if row["name"] == "val/perplexity"
        )
    assert after < 0.9 * before

    tokens = torch.tensor(AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text)["input_ids"])
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    @torch.no_grad()
    def perplexity():
        blocks = tokens[-round(len(tokens) / 10) :].split(64)
        losses = [
            model(block[None]).logits[0, :-1].log_softmax(-1).gather(1, block[1:, None]) for block in blocks
        ]
        return math.exp(-torch.cat(losses).mean())

    assert before == pytest.approx(perplexity(), rel=1e-4)
    model.load_state_dict(torch.load("run/model.pt", weights_only=True))
    assert after == pytest.approx(perplexity(), rel=1e-4)


class Numbers:
    def encode(self, text):
        return list(map(int, text.split()))

    def decode(self, ids):
        return " ".join(map(str, ids))


@pytest.mark.parametrize(
    ("model", "start"),
    [
        ({"kind": "GPT2LMHeadModel", "bos_token_id": 0, "eos_token_id": 0}, ""),
        (
            {"kind": "T5ForConditionalGeneration", "num_decoder_layers": 1, "decoder_start_token_id": 0},
            "3 4 5\n",
        ),
    ],
    ids=["causal", "encoder-decoder"],
)
def test_generated_text_is_the_models_own_and_changes_nothing(model, start):
    data = {"train": {"_target_": sentences}, "batch_size": 2}
    config = small_job(data=data, model={"_target_": tiny, **model}, loss=None, metrics=[])
    usual = {"_target_": "Generate", "prompts": "3 4 5", "tokenizer": Numbers(), "max_new_tokens": 6}
    sampled = usual | {"every_steps": 1, "do_sample": True, "num_return_sequences": 2}
    run = train(config | {"callbacks": {"sampled": sampled, "greedy": usual | {"every_epochs": 3}}})
    assert_identical(run, train(config, run_dir="without"))
    bare = tiny(**model).eval()
    bare.load_state_dict(run.weights())
    expected = bare.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=6)[0].tolist()
    newest = {sample.name: sample.text for sample in run.events(Sample)}
    assert list(newest) == ["sampled/1.1", "sampled/1.2", "greedy/1"]
    assert newest["greedy/1"] == start + Numbers().decode(expected)


def test_a_config_takes_the_keywords_that_its_signature_does_not_show():
    spec = {"_target_": "transformers.BertConfig", "num_labels": 3}
    builder = make_builder(load_config([small_job(vars={"bert": spec})]), None)
    builder.check_targets()
    assert builder.build_vars()["bert"].num_labels == 3
