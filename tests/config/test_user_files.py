import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tui_trainer.config import Builder, load_config, load_config_text

NETS = "from layers import WIDTH\nclass Net:\n    width = WIDTH\n"


def config_of(target):
    return load_config([{"data": {"train": "D"}, "model": str(target)}])


def built(config, copies=None):
    builder = Builder(config, {}, (), copies)
    return builder.build(config.settings.model, "model"), builder


def project(write, folder, width, name="nets.py"):
    write(f"{folder}/layers.py", f"WIDTH = {width}")
    return config_of(f"{write(f'{folder}/{name}', NETS)}:Net")


def widths_in_a_new_process(*objects):
    """Unpickles as a spawned loader worker does: with the parent's sys.path and nothing imported."""
    script = (
        "import pickle, sys; sys.path, objects = pickle.load(sys.stdin.buffer);"
        "print([one.width for one in pickle.loads(objects)])"
    )
    sent = pickle.dumps((sys.path, pickle.dumps(objects)))
    done = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def test_two_projects_with_the_same_file_names_stay_apart(write):
    first, second = project(write, "a", 1), project(write, "b", 2)
    models = [built(config)[0] for config in (first, second, first)]
    assert [model.width for model in models] == [1, 2, 1]
    assert [type(pickle.loads(pickle.dumps(model))) for model in models] == list(map(type, models))
    assert widths_in_a_new_process(*reversed(models)) == "[1, 2, 1]"
    assert widths_in_a_new_process(models[1], models[0]) == "[2, 1]"


@pytest.mark.parametrize("name", ["types.py", "pytest.py", "my net.v2.py", "my-net.py"])
def test_a_file_may_have_any_name(write, name):
    model, builder = built(project(write, "a", 3, name))
    assert model.width == 3
    assert sys.modules["pytest"] is pytest
    assert {file.name for file in builder.user_files()} == {name, "layers.py"}
    if name == "types.py":
        assert widths_in_a_new_process(model) == "[3]"


def test_an_edit_is_seen_even_with_the_same_size_and_time(write, tmp_path):
    config = project(write, "a", 1)
    assert built(config)[0].width == 1
    before = (tmp_path / "a/layers.py").stat()
    os.utime(write("a/layers.py", "WIDTH = 2"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert built(config)[0].width == 2
    assert not list(tmp_path.rglob("__pycache__"))


def test_user_files_are_those_that_this_config_imports(write, tmp_path):
    built(project(write, "a", 1))
    write("a/lazy.py", "")
    write("a/other.py", "import json, yaml, layers, tui_trainer\ndef make():\n    import lazy")
    for _ in range(2):
        _, builder = built(config_of("a/other.py:make"))
        assert builder.user_files() == [
            tmp_path / "a" / name for name in ("layers.py", "lazy.py", "other.py")
        ]


@pytest.mark.parametrize("with_init", [True, False])
def test_packages_are_found_from_any_folder_and_stay_apart(write, tmp_path, monkeypatch, with_init):
    configs = []
    for width in (1, 2):
        write(f"p{width}/src/layers.py", f"WIDTH = {width}")
        write(f"p{width}/src/nets.py", NETS.replace("layers", ".layers"))
        if with_init:
            write(f"p{width}/src/__init__.py", "")
        monkeypatch.chdir(tmp_path / f"p{width}")
        configs.append(config_of("src.nets.Net"))
    monkeypatch.chdir("/")
    saved = [load_config_text(config.to_yaml(), Path("/config.yaml")) for config in configs]
    assert [built(config)[0].width for config in (*saved, *configs)] == [1, 2, 1, 2]
    if with_init:
        assert built(config_of(tmp_path / "p1/src/nets.py:Net"))[0].width == 1


def test_a_file_can_import_from_the_working_folder(write):
    write("code_here/sizes.py", "WIDTH = 4")
    write("code_here/model.py", NETS.replace("layers", "code_here.sizes"))
    assert built(config_of("code_here/model.py:Net"))[0].width == 4


@pytest.mark.parametrize("gone", ["a", "a/layers.py"])
def test_copies_stand_in_for_files_that_are_gone(write, tmp_path, gone):
    config, copies = project(write, "a", 5), tmp_path / "run/source"
    copy_of = config.source_names.copy_of
    for file in built(config)[1].user_files():
        copy_of(file, copies).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy_of(file, copies))
    (shutil.rmtree if gone == "a" else os.unlink)(tmp_path / gone)
    model, builder = built(config, copies.rename(tmp_path / "moved"))
    assert model.width == 5
    files = builder.user_files()
    assert [copy_of(file, tmp_path / "moved").read_text() for file in files if file.name == "layers.py"] == [
        "WIDTH = 5"
    ]
