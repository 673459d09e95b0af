import copy
import gc
import importlib.util
import inspect
import pickle
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.engine.compute.recomputed import Block, Stack
from tests.engine.jobs import fault, planted
from tests.support.training import assert_identical, small_job, train
from tui_trainer import load
from tui_trainer.config import ConfigError, load_config
from tui_trainer.engine.compute.recompute import recompute_layers
from tui_trainer.errors import Refusal
from tui_trainer.run.events import LayerStats, ModelSummary

BLOCKS = "memory.recompute.types=Block"
KINDS = ["Block", "Cumulative", "Spectral", "Pruned", "Remembering", "Hooked", "Adapted"]


def own(name, **arguments):
    return {"_target_": f"{Path(__file__).with_name('recomputed.py')}:{name}", **arguments}


def stacked(kind="Block", **keys):
    return small_job(model=own("Stack", kind=kind), metrics=[], train={"epochs": 1}) | keys


def recomputing(model, **choice):
    config = load_config([small_job(memory={"recompute": choice or {"types": "Block"}})], [])
    recompute_layers(model, config, pytest.fail)
    return model


def built(kind="Block"):
    torch.manual_seed(0)
    return Stack(kind)


def passed(model, call=None):
    """Gradients and buffers after two backward passes."""
    torch.manual_seed(1)
    for _ in range(2):
        (model if call is None else call)(torch.randn(6, 4)).float().square().mean().backward()
    return [parameter.grad for parameter in model.parameters()], model.state_dict()


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def saved_bytes(model, call=None):
    saved = []
    note = torch.compiler.disable(lambda one: saved.append(one.nbytes) or one)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda one: one):
        (model if call is None else call)(torch.randn(600, 4))
    return sum(saved)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_has_the_same_bits(kind):
    assert_identical(train(stacked(kind), BLOCKS, run_dir="with"), train(stacked(kind), run_dir="without"))


@pytest.mark.parametrize("step", ["penalised", "twice"])
def test_so_has_a_step_with_several_passes(step):
    config = stacked("Spectral", step=own(step))
    assert_identical(train(config, BLOCKS, run_dir="with"), train(config, run_dir="without"))


@pytest.mark.parametrize("choice", [{"types": "Block"}, {"match": "blocks*"}])
def test_a_layer_keeps_nothing_and_runs_twice_also_where_matches_are_nested(choice, monkeypatch):
    model, calls, dropout = recomputing(built(), **choice), [], nn.functional.dropout
    assert saved_bytes(model) == (600 * 4 + 4 * 3) * 4 < saved_bytes(built()) / 10  # the head's alone
    monkeypatch.setattr(nn.functional, "dropout", lambda *given: calls.append(1) or dropout(*given))
    model(torch.randn(6, 4)).sum().backward()
    assert len(calls) == 2 * len(model.blocks)
    assert_same(passed(recomputing(built(), **choice)), passed(built()))


def test_a_shared_layer_may_be_recomputed_within_another():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(shared := Block(), nn.Sequential(shared, Block()))

    assert_same(passed(recomputing(model(), match="?")), passed(model()))


def test_hooks_that_look_see_each_pass_once_and_may_add_to_the_loss():
    def watched(model):
        seen, terms = [], []
        for layer in (model.blocks[0], model.blocks[0].first):
            layer.register_forward_pre_hook(lambda *_: seen.append("before"))
            layer.register_forward_hook(lambda _, given, output: terms.append(output.square().mean()))
            layer.register_forward_hook(lambda _, given, output: seen.append("after") or output)
        with nn.modules.module.register_module_forward_hook(lambda one, *_: seen.append(type(one))):
            result = passed(model, lambda inputs: model(inputs) + terms.pop() + terms.pop())
        assert not terms
        return seen, result

    (seen, result), (expected_seen, expected) = watched(recomputing(built())), watched(built())
    assert seen == expected_seen
    assert_same(result, expected)


def test_a_hook_that_is_gone_by_the_backward_pass_still_counts():
    def steered(model):
        def call(inputs):
            with model.blocks[0].first.register_forward_hook(lambda _, given, output: output.sin()):
                return model(inputs)

        return passed(model, call)

    assert_same(steered(recomputing(built())), steered(built()))


def test_weights_that_were_lent_for_the_forward_pass_are_those_of_the_second():
    def lent(model):
        def call(inputs):
            halved = {name: weights / 2 for name, weights in model.named_parameters()}
            return torch.func.functional_call(model, halved, inputs)

        return passed(model, call)

    assert_same(lent(recomputing(built())), lent(built()))


def test_under_autocast():
    def cast(model):
        return passed(model, torch.autocast("cpu", torch.bfloat16)(model.forward))

    assert_same(cast(recomputing(built())), cast(built()))


class Cache:
    def __init__(self):
        self.keys = []


class Caching(nn.Linear):
    def forward(self, inputs, *, cache):
        cache.keys.append(super().forward(inputs).tanh())
        return torch.stack(cache.keys).square().mean(0)


def test_a_cache_is_appended_to_once_and_goes_with_its_graph():
    def cached(model):
        def call(inputs):
            caches.append(cache := Cache())
            return model[1](model[0](inputs, cache=cache), cache=cache)

        caches = []
        result = passed(model, call)
        assert [len(cache.keys) for cache in caches] == [2, 2]
        left = weakref.ref(call(torch.ones(1, 4)) is None or caches.pop().keys[0])
        gc.collect()
        assert left() is None
        return result

    plain = nn.Sequential(Caching(4, 4), Caching(4, 4))
    assert_same(cached(recomputing(copy.deepcopy(plain), types="Caching")), cached(plain))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_computes_with_its_own_weights(duplicate):
    model = recomputing(built())
    twin = duplicate(model)
    nn.init.zeros_(model.blocks[0].first.weight)
    assert_same(passed(twin), passed(built()))
    assert type(twin.blocks[0]) is Block
    assert list(inspect.signature(twin.blocks[0].forward).parameters) == ["inputs"]


def test_names_groups_statistics_and_averaging_stay_and_a_resume_may_switch_it():
    config = stacked(groups={"one": {"match": "blocks.0.first.*", "lr_scale": 0.1}})
    config["callbacks"] = {"ema": {"_target_": "EMA", "decay": 0.5}}
    plain = train(config, run_dir="without")
    train(config, BLOCKS, run_dir="with", at={2: "quit"}, code=75)
    train(config, "memory.recompute=null", run_dir="with", at={4: "quit"}, code=75)
    run = train(config, BLOCKS, run_dir="with")
    assert_identical(run, plain)
    assert run.events(ModelSummary)[0].modules == plain.events(ModelSummary)[0].modules
    assert run.events(LayerStats)[0].layers == plain.events(LayerStats)[0].layers
    assert "forward" not in vars(load(run.path).blocks[0])


def test_a_nan_is_traced_to_the_same_place():
    config = planted(fault("points", nan=[9]), own("Stack"))
    run, plain = train(config, BLOCKS, run_dir="with"), train(config, run_dir="without")
    assert run.status.diagnosis.text == plain.status.diagnosis.text
    assert run.status.diagnosis.samples == [9]
    assert_identical(run, plain)


def test_what_cannot_be_recomputed_is_refused():
    with pytest.raises(ConfigError, match=r"blocks only holds layers.*`match: blocks\.\*`"):
        recomputing(built(), match="blocks")
    with pytest.raises(ConfigError, match="matches no layer of the model, which has ModuleList, Block"):
        recomputing(built(), types="Blok")
    with pytest.raises(ConfigError, match="0 is or holds TorchScript"):
        recomputing(nn.Sequential(torch.jit.script(nn.Linear(1, 1))), match="0")
    with pytest.raises(Refusal, match=r"blocks\.1 cannot run again, as its input was changed in place"):
        passed(recomputing(built("InPlace")))


def test_layers_that_stay_uncompiled_are_named():
    config, told = load_config([small_job(compile=True)], [BLOCKS]), []
    for kind in ("Stateless", "Centring"):
        recompute_layers(built(kind), config, told.append)
    assert len(told) == 1 and "uncompiled: blocks.0" in told[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Stateless", "Block", "Centring", "Remembering"])
def test_compiled(kind):
    """The compiler recomputes the first two, and must leave the others to us."""

    def compiled(model):
        torch.compiler.reset()
        random.seed(0), np.random.seed(0)
        call = torch.compile(model, backend="aot_eager", fullgraph=kind == "Stateless")
        return passed(model, call), saved_bytes(model, call)

    (result, saved), (expected, usual) = compiled(recomputing(built(kind))), compiled(built(kind))
    assert_same(result, expected)
    assert saved < usual / 2


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="`make test-slow` installs it")
@pytest.mark.parametrize(
    ("block", "model"),
    [
        ("GPT2Block", {"kind": "GPT2LMHeadModel"}),
        ("LlamaDecoderLayer", {"kind": "LlamaForCausalLM", "intermediate_size": 8, "attention_dropout": 0.1}),
        ("T5Block", {"kind": "T5ForConditionalGeneration", "d_ff": 8, "decoder_start_token_id": 0}),
    ],
)
def test_hugging_face_models_with_their_caches(block, model):
    from tests.libraries.test_hugging_face import sentences, tiny

    data = {"train": {"_target_": sentences}, "batch_size": 2}
    config = stacked(data=data, model={"_target_": tiny, "use_cache": True, **model}, loss=None)
    run = train(config, f"memory.recompute.types={block}", run_dir="with")
    assert_identical(run, train(config, run_dir="without"))
