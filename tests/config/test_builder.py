from functools import partial

import pytest
import torch

from tui_trainer.config import ConfigError, Reach, diff, load_config, reach

PARTS = """
class Box:
    built = 0

    def __init__(self, *items, size: int = 1, rate=0.5, on=True, label: str = "", inner=None):
        Box.built += 1
        self.size, self.rate, self.on, self.label, self.inner = size, rate, on, label, inner

def scaled(output, target, by=1):
    return (output - target).abs().mean() * by

def broken():
    raise ValueError("mine")
"""


@pytest.fixture
def build(write, load, builder_for):
    write("parts.py", PARTS)

    def build(text, key="model", method="build"):
        config = load(text)
        builder = builder_for(config)
        builder.check_targets()
        return getattr(builder, method)(getattr(config.settings, key), key)

    return build


def test_nested_components_are_built_first(build):
    model = build("""
        model:
          _target_: Sequential
          _convert_: all
          _args_: [{_target_: torch.nn.Linear, _args_: [2, '3'], bias: no}, {_target_: ReLU}]
    """)
    assert str(model) == str(torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.ReLU()))


def test_partial_and_recursive(build):
    box = build("model: {_target_: parts.py:Box, inner: {_target_: Linear, _partial_: true, in_features: 2}}")
    assert box.inner(out_features=3).weight.shape == (3, 2)
    box = build("model: {_target_: parts.py:Box, _recursive_: false, inner: {_target_: Unknown}}")
    assert box.inner == {"_target_": "Unknown"}


def test_arguments_are_read_as_their_parameters_mean_them(build):
    box = build("model: {_target_: parts.py:Box, size: 1e3, rate: '1e-3', on: off, label: no, inner: '5'}")
    assert repr((box.size, box.rate, box.on, box.label, box.inner)) == "(1000, 0.001, False, 'no', '5')"
    assert build("model: {_target_: Linear, in_features: '64', out_features: 1}").in_features == 64
    assert build("model: {_target_: parts.py:Box, on: auto}").on == "auto"  # a default only hints
    assert build("model: {_target_: Conv2d, _args_: [1, 1, 3], padding: same}").padding == "same"


def test_the_optimizer_gets_parameters_and_defaults(load, builder_for):
    config = load("optimizer: {lr: 0.5, betas: ['0.8', '0.9'], amsgrad: off}")
    parameters = [torch.nn.Parameter(torch.zeros(1))]
    built = builder_for(config).build(
        config.settings.optimizer, "optimizer", parameters, lr=1, eps=2, alien=3
    )
    wanted = {"lr": 0.5, "eps": 2, "amsgrad": False}
    assert {key: built.defaults[key] for key in wanted} == wanted
    assert tuple(built.defaults["betas"]) == (0.8, 0.9)  # only newer torch makes a tuple of them itself
    live = builder_for(config).build(partial(torch.optim.SGD, lr=0.25), "optimizer", parameters)
    assert live.defaults["lr"] == 0.25


def test_nested_schedulers_get_what_is_injected(load, builder_for):
    config = load("""
        scheduler:
          _target_: SequentialLR
          schedulers: [{_target_: ConstantLR}, {_target_: StepLR, step_size: 1}]
          milestones: [2]
    """)
    builder = builder_for(config)
    builder.check_targets()
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    injecting = builder.injecting(lambda target, keywords: {"optimizer": optimizer})
    built = injecting.build(config.settings.scheduler, "scheduler")
    assert [inner.optimizer for inner in built._schedulers] == [optimizer, optimizer]
    assert builder.build({"_target_": "ReLU"}, "model").inplace is False


def test_a_function_is_bound_and_a_class_instantiated(build):
    one, zero = torch.ones(1), torch.zeros(1)
    assert build("loss: {_target_: parts.py:scaled, by: 3}", "loss", "build_callable")(one, zero) == 3
    assert build("loss: parts.py:scaled", "loss", "build_callable").__name__ == "scaled"
    assert isinstance(build("loss: MSELoss", "loss", "build_callable"), torch.nn.MSELoss)


def test_our_wrapping_losses_take_functions_as_they_are(build):
    text = """
        loss:
          _target_: WeightedLoss
          terms: {a: {_target_: parts.py:scaled, by: 3}, b: parts.py:scaled, c: MSELoss}
          weights: {b: '0.5'}
    """
    context = type("Context", (), {"step": 1, "training": True})
    loss = build(text, "loss", "build_callable")
    assert loss(torch.full((1,), 2.0), torch.zeros(1), None, context)["loss"] == 6 + 1 + 4


def test_references(write, load, builder_for):
    write("parts.py", PARTS)
    config = load("""
        vars:
          first: {_ref_: vars.box.inner.sizes.1}
          box: {_target_: parts.py:Box, inner: {sizes: [4, 5]}}
        model: {_target_: parts.py:Box, inner: {_ref_: vars.box}, size: {_ref_: data.train.real}}
    """)
    builder = builder_for(config)
    variables = builder.build_vars()
    assert (variables["first"], variables["box"].built) == (5, 1)
    with pytest.raises(ConfigError, match=r"cfg.yaml:5: model.size: `data.train.real` is nothing that"):
        builder.build(config.settings.model, "model")
    builder.provide("data.train", 7)
    model = builder.build(config.settings.model, "model")
    assert (model.inner, model.size) == (variables["box"], 7)


def test_live_objects_pass_untouched(builder_for):
    samples, layer = [{"_target_": "nothing"}], torch.nn.ReLU()
    model = {"_target_": torch.nn.Sequential, "_args_": [layer]}
    config = load_config([{"data": {"train": samples}, "model": model}])
    builder = builder_for(config)
    builder.check_targets()
    assert builder.build(config.settings.data.train, "data.train") is samples
    assert builder.build(config.settings.model, "model")[0] is layer


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "\nloss: CrossEntropy",
            "cfg.yaml:2: loss: `CrossEntropy` is no built-in or torch class; did you mean",
        ),
        ("model: part.py:Box", "part.py; did you mean `parts.py`?"),
        ("model: parts.py:Bax", "parts.py has no `Bax`; did you mean `Box`?"),
        ("model: parts.py", "is no target; write file.py:name"),
        ("model: parts.py:Box.built", "not a class or a function"),
        ("model: not_installed.Net", "there is no module `not_installed`"),
        ("model: torch.nn.Linaer", "torch.nn has no `Linaer`; did you mean `Linear`?"),
        (
            "model:\n  _target_: parts.py:Box\n  sise: 1",
            "cfg.yaml:3: model.sise: Box takes no argument `sise`; did",
        ),
        ("model: {_target_: ReLU, inplace: perhaps}", "model.inplace: must be true or false"),
        ("model: {_target_: parts.py:Box, size: '1,000'}", "model.size: must be a number"),
        ("model: {_target_: ReLU, _args_: [1, 2]}", "model._args_: ReLU takes 1 positional, not 2"),
        ("model: {_target_: Linear, in_features: 1}", "model: Linear needs `out_features`"),
        ("model: {_target_: Dropout, p: 2}", "cfg.yaml:1: model: Dropout: dropout probability"),
        ("model: {_target_: Digits, split: dev}", "model: Digits: split must be"),
        ("optimizer: {params: 1}", "optimizer.params: AdamW already gets this by position"),
        ("data:\n  val:\n    a: {_target_: Digits, splt: x}", "cfg.yaml:3: data.val.a.splt"),
        (
            "callbacks: {c: {_target_: parts.py:Box, inner: [{_target_: No}]}}",
            "callbacks.c.inner.0: `No` is no",
        ),
        ("vars: {a: {_ref_: vars.a}}\nmodel: {_ref_: vars.a}", "refers to itself"),
        ("vars: {a: {size: 1}}\nmodel: {_ref_: vars.a.sise}", "vars.a has no `sise`; did you mean `size`?"),
    ],
)
def test_wrong_components_are_located(build, text, message):
    with pytest.raises(ConfigError) as caught:
        build(text)
    assert message in str(caught.value)


def test_the_users_own_errors_pass_through(build, write):
    with pytest.raises(ValueError, match=r"^mine$"):
        build("model: parts.py:broken")
    write("needy.py", "import not_installed")
    for target in ("needy.py:Net", "needy.Net"):
        with pytest.raises(ModuleNotFoundError):
            build(f"model: {target}")


def test_a_value_is_the_named_object_and_is_not_called(build):
    assert build(
        "model: {_target_: Linear, _args_: [2, 3], dtype: {_value_: torch.bfloat16}}"
    ).bias.dtype is (torch.bfloat16)
    box = build("model: {_target_: parts.py:Box, inner: [{_value_: parts.py:broken}, {_value_: ReLU}]}")
    assert (box.inner[0].__name__, box.inner[1]) == ("broken", torch.nn.ReLU)
    assert (
        build("loss: {_value_: torch.nn.functional.l1_loss}", "loss", "build_callable").__name__ == "l1_loss"
    )


def test_a_values_file_is_found_from_any_folder_and_may_move(write, tmp_path):
    text = "data: {train: Digits}\nmodel: {_target_: Identity, init: {_value_: nets.py:init}}"
    old, new = (load_config([write(f"{folder}/cfg.yaml", text)]).flat for folder in "ab")
    assert old["model.init._value_"] == f"{tmp_path}/a/nets.py:init"
    assert list(map(reach, diff(old, new))) == [Reach.RELAUNCH]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{_value_: torch.bfloat61}", "model.inner: torch has no `bfloat61`; did you mean `bfloat16`?"),
        ("{_value_: parts.py:scalde}", "has no `scalde`; did you mean `scaled`?"),
        ("{_value_: nowhere.thing}", "model.inner: there is no module `nowhere`"),
        ("{_value_: 3}", "model.inner._value_: must name an object, such as torch.bfloat16, not 3"),
        ("{_value_: torch.relu, a: 1}", "model.inner.a: cannot stand beside _value_"),
        (
            "{_target_: {_ref_: optimizer.step}}",
            "`optimizer.step` is nothing that has been built by now; the",
        ),
        (
            "{_ref_: data.train}",
            "`data.train` is nothing that has been built by now; the order is vars, data",
        ),
        ("{_target_: {_value_: math.pi}}", "model.inner: its target is 3.14"),
    ],
)
def test_what_cannot_be_found_is_refused_with_its_line(build, entry, message):
    with pytest.raises(ConfigError) as caught:
        build(f"model:\n  _target_: parts.py:Box\n  inner: {entry}")
    assert "cfg.yaml:3: " in str(caught.value) and message in str(caught.value)


def test_a_missing_value_is_refused_before_anything_is_built(load, builder_for):
    with pytest.raises(ConfigError, match=r"vars\.kind: torch has no `halve`"):
        builder_for(load("vars: {kind: {_value_: torch.halve}}")).check_targets()


def test_a_target_may_be_something_built(build):
    text = """
        vars: {layer: {_target_: Linear, _args_: [2, 3]}}
        model: {_target_: {_ref_: vars.layer.requires_grad_}, %s: no}
    """
    assert build(text % "requires_grad").weight.requires_grad is False
    with pytest.raises(ConfigError, match=r"cfg.yaml:3: model.require_grad: .*did you mean `requires_grad`"):
        build(text % "require_grad")


def test_values_and_called_references_merge_as_targets_do(load):
    text = "optimizer: {_target_: {_ref_: model.make}, a: 1, kind: {_value_: torch.half}}"
    same = load(
        text, "optimizer={_target_: {_ref_: model.make}, b: 2}", "optimizer.kind={_value_: torch.int8}"
    )
    assert same.settings.optimizer == {
        "_target_": {"_ref_": "model.make"},
        "a": 1,
        "b": 2,
        "kind": {"_value_": "torch.int8"},
    }
    other = {"_target_": {"_ref_": "model.other"}}
    assert load(text, "optimizer._target_={_ref_: model.other}").settings.optimizer == other
    assert load(text, "optimizer=SGD").settings.optimizer == {"_target_": "SGD"}
