import math
import os
import subprocess
import sys

import pytest
import yaml

from tui_trainer.config import ConfigError, load_config

CLEAN = """\
name: café
precision: fp16
data:
  train: {_target_: Digits, split: train}
  batch_size: 1000
  shuffle: false
model: MLP
optimizer:
  lr: 0.001
"""


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-3", 0.001), ("1E3", 1000.0), ("+.5", 0.5), ("5.", 5.0), ("-.inf", -math.inf)],
        *[("010", 10), ("1_000", 1000), ("0x1f", 31), ("0o17", 15), ("12:00", "12:00"), ("1_", "1_")],
        *[("no", "no"), ("on", "on"), ("True", True), ("~", None), ("2026-01-02", "2026-01-02")],
        *[("'1e3'", "1e3"), ("!!str 5", "5"), ("!!float 5", 5.0), ("!!python/tuple [1, 2]", [1, 2])],
        *[("a\tb", "a\tb"), ("'a\t'", "a\t"), ("{1: a, '2': b}", {1: "a", "2": "b"})],
    ],
)
def test_scalars_read_alike_in_files_and_overrides(load, text, value):
    for config in (load(f"vars:\n  x: {text}"), load("", f"vars.x={text}")):
        assert config.settings.vars["x"] == value
        assert type(config.settings.vars["x"]) is type(value)


def test_pyyaml_itself_is_left_alone():
    assert yaml.safe_load("[no, 1e-3]") == [False, "1e-3"]


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(
            CLEAN.replace("\n", end).encode()
            for end in ("\r\n", "\r", "\r\r\n", "\t\n", " \n\t\n", "\t# c\n")
        ),
        CLEAN.replace(": ", ":\t").encode(),
        CLEAN.replace("1000", "1_000").replace("0.001", "1e-3").encode(),
        CLEAN.replace("1000", "'1000'").replace("0.001", '"1e-3"').encode(),
        CLEAN.replace("1000", "1e3").replace("false", "OFF").replace("fp16", "FP16").encode(),
        (CLEAN + "train:\nstop:\n  # patience: 3\nmetrics:\ncallbacks:\nvars:\ntags:\nlog:\n").encode(),
        f"%YAML 1.2\n---\n{CLEAN}---\n".encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("é", "e\u0301").encode(),
    ],
    ids=lambda content: "saved",
)
def test_files_as_people_save_them(write, content):
    assert load_config([write("a.yaml", content)]).flat == load_config([write("b.yaml", CLEAN)]).flat


def test_any_locale_and_any_path(write):
    path = write("mes données/c f.yaml", CLEAN)
    script = (
        "import sys; from tui_trainer.config import *; config = load_config([sys.argv[1]]);"
        "print(ascii(config.settings.name), 'torch' in sys.modules)"
    )
    plain_c = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-c", script, path], env=os.environ | plain_c, capture_output=True)
    assert done.stdout == b"'caf\\xe9' False\n", done.stderr


def test_anchors_and_merge_keys(load):
    config = load("""
        vars:
          a: &a {x: 1, y: 1}
          b: &b {y: 2, z: 2}
          c: {x: 3, <<: [*a, *b]}
    """)
    assert config.settings.vars["c"] == {"x": 3, "y": 1, "z": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ntags: []\nseed: 2", "cfg.yaml:3: seed: duplicate key, first given on line 1"),
        ("train:\n\tepochs: 1", "cfg.yaml:2: not valid YAML: this line is indented with a tab"),
        (
            "train:\n  epochs: 1\n\t\t\tsteps: 1",
            "cfg.yaml:3: not valid YAML: this line is indented with a tab",
        ),
        ("tags: [a\nseed: 1", "while parsing a flow sequence from line 1"),
        ("seed:1\ntags: []", "a space follows each key's colon"),
        ("seed: 1\n---\nseed: 2", "cfg.yaml:3: a second YAML document"),
        ("- a", "a config is a mapping"),
        ("seed: *gone", "undefined alias 'gone'"),
        ("seed: !!python/object/apply:os.getpid []", "cannot use the tag !!python/object/apply:os.getpid"),
        ("vars: {[a]: 1}", "a key must be a name"),
        ("vars: {<<: 1}", "merges mappings only"),
        ("seed: 1\nname: \x00\x01", "cfg.yaml:2: not valid YAML: it has the control character"),
        ("seed: 1\nname: café".encode("cp1252"), "cfg.yaml:2: this is not UTF-8"),
        ("name: “a”", "U+201C"),
        ("name:\u00a0a\nseed: 1", "cfg.yaml:1: not valid YAML: it has the typographic character U+00A0"),
        ("```yaml\nseed: 1\n```", "cfg.yaml:1: not valid YAML: this is Markdown's code fence"),
        ("vars: {x: \u22121}", "U+2212"),
        (
            "train:\n\u00a0\u00a0epochs: 1",
            "cfg.yaml:2: '\\xa0\\xa0epochs' has the typographic character U+00A0",
        ),
        ("optimizer:\n  lr: 0,001", "cfg.yaml:2: optimizer.lr: must be a number, not '0,001' (write 0.5"),
        ("optimizer: {lr: 0,001}", "optimizer.1: an argument's name must be text"),
        ("vars: {x: '???'}\nseed: ???", "seed: is still ???"),
    ],
)
def test_broken_files_are_refused_with_the_cause(refusal, text, message):
    assert message in refusal(text)


def test_missing_files(write, refusal, tmp_path):
    write("base.yaml", "")
    assert "cfg.yaml:1: extends: cannot read" in refusal("extends: bsae.yaml")
    with pytest.raises(ConfigError, match=r"No such file or directory; did you mean `base.yaml`"):
        load_config([tmp_path / "base.yml"])
    with pytest.raises(ConfigError, match=r"base.yaml is empty"):
        load_config([tmp_path / "base.yaml"])
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config([tmp_path])


def test_include_puts_a_file_in_a_keys_place(write, load, refusal, tmp_path):
    write("parts/model.yaml", "_target_: nets.py:Net\nsizes: !include sizes.yaml")
    write("parts/sizes.yaml", "[1, 2]")
    model = {"_target_": f"{tmp_path}/parts/nets.py:Net", "sizes": [1, 2]}
    assert load("model: !include parts/model.yaml").settings.model == model
    assert load("", "model=!include parts/model.yaml").settings.model == model
    write("parts/train.yaml", "\nepochs: -1")
    assert "parts/train.yaml:2: train.epochs" in refusal("train: !include parts/train.yaml")


def test_cycles_are_refused(write, refusal):
    write("b.yaml", "vars: !include cfg.yaml")
    assert "cycle: cfg.yaml -> b.yaml -> cfg.yaml" in refusal("extends: b.yaml")
    assert "contains itself" in refusal("vars: &a {b: *a}")
    assert "cycle: vars.a -> vars.b -> vars.a" in refusal("vars: {a: ${vars.b}, b: ${vars.a}}")


def test_limits(write, refusal):
    assert "limit of 1,000,000 bytes" in refusal("#" * 1_000_001)
    assert "nested more than 64 deep" in refusal("vars: " + "[" * 200)
    aliases = "".join(f"  a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
    assert "more than 100,000 values" in refusal("vars:\n  a0: &a0 1\n" + aliases)
    texts = "".join(f"  a{i + 1}: {f'${{vars.a{i}}}' * 9}\n" for i in range(12))
    assert "past the limit" in refusal(f"vars:\n  a0: {'x' * 1000}\n" + texts)
    write("empty.yaml", "")
    assert "at most 100 files" in refusal(f"extends: [{'empty.yaml, ' * 100}]")
