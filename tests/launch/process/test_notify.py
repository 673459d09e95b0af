import importlib.util
import socket
from pathlib import Path

import pytest

from tests.support.process import PATIENCE_SECONDS, wait_for
from tests.support.service import TOKEN, assert_keeps_the_secret
from tests.support.training import scripted, small_job, train
from tui_trainer.errors import Refusal
from tui_trainer.launch.process import notify
from tui_trainer.run.commands import parse_command

HOOK = {"urls": "${env:HOOK}"}
URL = f"json://127.0.0.1:1/{TOKEN}"


@pytest.mark.parametrize(
    ("keys", "overrides"),
    [
        ({"notify": {"urls": ["${env:HOOK}", URL]}}, []),
        ({"notify": URL}, []),
        ({"notify": {"urls": {"a": URL}}}, []),
        ({"notify": {"urls": f"${{env:HOOK,{URL}}}"}}, []),
        ({"notify": {"urls": "${vars.url}"}, "vars": {"url": URL}}, []),
        ({}, [f"notify.urls={URL}"]),
        ({}, [f"notify={{urls: ['{URL}']}}"]),
    ],
)
def test_a_written_url_is_refused_unquoted_before_any_file_is_written(keys, overrides, monkeypatch):
    monkeypatch.setenv("HOOK", URL)
    with pytest.raises(Refusal, match="a URL is a secret") as refusal:
        train(small_job(**keys), *overrides)
    assert TOKEN not in str(refusal.value) and not list(Path().iterdir())


def test_no_command_carries_a_url_into_the_run():
    with pytest.raises(Refusal, match="next launch"):
        parse_command(["set", "train.epochs=2", f"notify.urls={URL}"], "ctl")


def test_the_missing_extra_is_named(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "apprise" else find(name))
    monkeypatch.setenv("HOOK", URL)
    assert "pip install 'tui-trainer[notify]'" in train(small_job(notify=HOOK), code=2).ending.reason


@pytest.mark.slow
def test_a_url_that_apprise_cannot_use_is_refused_by_its_variable(monkeypatch, capfd):
    monkeypatch.setattr(notify, "_PATIENCE_SECONDS", PATIENCE_SECONDS)  # a check that takes longer passes
    monkeypatch.setenv("HOOK", f"nonsense://{TOKEN}")
    reason = train(small_job(notify=HOOK), code=2).ending.reason
    assert "${env:HOOK} is no URL that Apprise can use" in reason
    assert_keeps_the_secret(Path(), reason, *capfd.readouterr())


@pytest.mark.slow
def test_a_message_gets_through_beside_a_dead_and_a_hanging_service(service, monkeypatch, capfd):
    monkeypatch.setattr(notify, "_PATIENCE_SECONDS", 1.0)
    with socket.create_server(("127.0.0.1", 0)) as hanging, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HANGS", f"json://127.0.0.1:{hanging.getsockname()[1]}/{TOKEN}?rto=600")
        monkeypatch.setenv("DEAD", f"json://127.0.0.1:{dead.getsockname()[1]}/{TOKEN}")
        run = train(
            scripted([0.2, 0.9, 0.5], notify={"urls": ["${env:HANGS}", "${env:DEAD}", "${env:HOOK}"]})
        )
        (message,) = wait_for(lambda: service.messages)
        wait_for(lambda: "URL 2 did not take the message" in run.log)
        assert "URL 1" not in run.log, "the launch was over while that service still hung"
    wait_for(lambda: "URL 1 did not take the message" in run.log)
    assert (message["title"], message["type"]) == ("small: finished", "success")
    assert message["message"].splitlines()[:2] == [
        f"finished at step 3: {run.ending.reason}",
        "best val/score 0.9000 at step 2",
    ]
    assert_keeps_the_secret(Path(), *capfd.readouterr())


@pytest.mark.slow
def test_folds_send_one_message_and_events_choose(service):
    config = small_job(notify=HOOK, folds={"k": 2})
    del config["data"]["val"]
    train(config)
    assert "mean/val/loss" in wait_for(lambda: service.messages)[0]["message"]
    only = {"notify": HOOK | {"events": "diverged"}}
    train(small_job(**only), run_dir="finishes")
    train(small_job(**only), "nan.max_grad_norm=1e-12", "nan.rollbacks=0", run_dir="diverges", code=3)
    wait_for(lambda: len(service.messages) > 1)
    assert [message["title"] for message in service.messages] == ["small: finished", "small: diverged"]
