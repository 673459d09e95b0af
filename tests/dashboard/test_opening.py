import re

import pytest

from tests.dashboard.fakes import CONFIG, FakeHost, FakeRun, dashboard, piloted
from tui_trainer.config import load_config
from tui_trainer.dashboard import catalog

YAML = "data: {train: Digits}\nmodel: MLP\nloss: CrossEntropyLoss\noptimizer: {lr: 0.001}\n"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "unrelated.yaml").write_text("services: {}\n")
    (tmp_path / "job.yaml").write_text(YAML)
    return tmp_path / "job.yaml"


@pytest.fixture
def job(tmp_path, config):
    return FakeRun(tmp_path / "runs/job/001", load_config([config]).flat).start().train(2)


@pytest.fixture
def host(tmp_path):
    return FakeHost(FakeRun(tmp_path / ".elsewhere/next/007"))


async def open_(user, text, *keys):
    await user.press("o")
    await user.sees("Open a config")
    await user.paste(text)
    await user.press("enter", *keys)


@piloted
async def test_an_edited_config_shows_its_differences_and_applies_the_live_ones(job, config, host):
    async with dashboard(job, host=host) as user:
        await open_(user, "job.yaml")
        await user.sees("job.yaml does not differ from this run")
        config.write_text(YAML.replace("0.001", "1.0e-5") + "seed: 3\n")
        await open_(user, "job.yaml")
        await user.sees("job.yaml differs from this run")
        assert re.search(r"optimizer.lr +0.001 +1e-05 +live", user.text)
        assert re.search(r"seed +0 +3 +new run", user.text)
        await user.press("a")
        await user.until(lambda: job.asked == ["set optimizer.lr=1e-05"])
    assert host.launched == []


@piloted
async def test_an_argument_that_the_file_leaves_out_is_not_set_to_null(job, config, host):
    config.write_text(YAML.replace("optimizer: {lr: 0.001}", "train: {clip_norm: 1}"))
    async with dashboard(job, host=host) as user:
        await open_(user, "job.yaml")
        await user.click("apply 1 live")
        await user.until(lambda: job.asked == ["set train.clip_norm=1.0"])


@piloted
async def test_a_new_run_starts_only_once_this_one_is_saved(job, config, host):
    config.write_text(YAML + "seed: 3\n")
    async with dashboard(job, host=host) as user:
        await open_(user, "job.yaml")
        await user.click("save, then new run")
        await user.sees("saving this run first")
        assert (job.asked, host.launched) == (["quit"], [])
        job.turn("interrupted")
        await user.sees("starting  digits")
        assert host.launched == [config] and user.app.session.link.folder.path.name == "007"


@piloted
async def test_a_broken_config_leaves_the_run_alone(job, config, host):
    config.write_text(YAML + "trian: {epochs: 3}\n")
    async with dashboard(job, host=host) as user:
        await open_(user, "job.yaml")
        await user.sees("That cannot be opened")
        assert "trian" in user.text
    assert (job.asked, host.launched) == ([], [])


@piloted
async def test_a_checkpoint_of_the_live_run_is_a_rewind(run, host):
    run.folder.best.symlink_to(run.folder.checkpoint(200).name)
    async with dashboard(run, host=host) as user:
        await open_(user, "best.pt")
        await user.sees("Rewind to step 200?")
        await user.press("y")
        await user.until(lambda: run.asked == ["rewind 200"])


@piloted
async def test_a_typed_path_opens_and_an_attached_run_goes_on(run, host, tmp_path):
    run.attached = True
    (tmp_path / ".elsewhere/weights.pt").touch()
    async with dashboard(run, host=host) as user:
        await open_(user, ".elsewhere/wei")
        await user.until(lambda: host.launched == [tmp_path / ".elsewhere/weights.pt"])
    assert run.asked == []


@piloted
async def test_an_ended_run_continues_from_a_checkpoint(run, host):
    async with dashboard(run.turn("interrupted"), host=host) as user:
        await user.press("6")
        await user.sees("continue from it")
        await user.press("down", "enter", "y")
        await user.until(lambda: host.launched == [run.folder.checkpoint(200)])


@pytest.mark.parametrize("shown", ["that run", "another, live run", "the start screen"])
@piloted
async def test_an_older_checkpoint_is_gone_back_to_only_after_a_yes(run, job, host, shown):
    job.turn("interrupted").folder.last.symlink_to(job.folder.checkpoint(200).name)
    link = {"that run": job, "another, live run": run, "the start screen": None}[shown]
    async with dashboard(link, host=host) as user:
        await open_(user, "job/001 0100")
        await user.sees("Continue from step 100?")
        await user.press("escape")
        assert (run.asked, host.launched) == ([], [])
        await open_(user, "job/001 0100", "y")
        run.turn("interrupted")
        await user.until(lambda: host.launched == [job.folder.checkpoint(100)])


@piloted
async def test_keys_typed_ahead_of_a_launch_reach_the_new_run(job, host):
    launched = host.next_run.start()
    async with dashboard(None, host=host, typed_ahead=["down", "enter", "s", "ctrl+c"]):
        assert launched.asked == ["save", "quit"]


@pytest.mark.parametrize(
    ("keys", "target"),
    [(["enter"], None), (["down", "enter"], "job.yaml"), (["end", "c"], "runs/job/001")],
)
@piloted
async def test_the_start_screen_trains_and_continues(job, host, tmp_path, keys, target):
    job.turn("interrupted")
    async with dashboard(None, host=host) as user:
        await user.sees("interrupted")
        assert "unrelated.yaml" not in user.text
        await user.press(*keys)
        await user.sees("starting  digits")
    assert host.launched == [target and tmp_path / target]


@piloted
async def test_the_start_screen_compares_marked_runs_and_escape_returns(run, tmp_path):
    other = FakeRun(tmp_path / "runs/digits/002", CONFIG | {"seed": 1}).start().train(1).turn("finished")
    run.turn("interrupted")
    async with dashboard(None) as user:
        await user.sees("runs/digits/002")
        await user.press("down", "space", "down", "space", "enter")
        await user.sees("━ digits/002")
        assert user.app.session.link.folder == run.folder
        assert user.app.session.overlays[0].folder == other.folder
        await user.press("escape")
        await user.sees("Train, continue or compare")
        await user.press("escape", "q")
    assert (user.app.session, user.app.return_value) == (None, "quit")


@piloted
async def test_a_refused_launch_stays_on_the_start_screen(config):
    async with dashboard(None, host=FakeHost(refusal="job.yaml:2: model: [nope] is unknown")) as user:
        await open_(user, "job.yaml")
        await user.sees("job.yaml:2: model: [nope] is unknown")
        await user.press("escape")
        await user.sees("nothing was opened")


@piloted
async def test_a_config_whose_run_has_finished_says_so_and_offers_a_new_one(job, config):
    job.attached = True
    host = FakeHost(job.turn("finished"))
    async with dashboard(None, host=host) as user:
        await open_(user, "job.yaml")
        await user.sees("Its run runs/job/001 has finished")
        job.attached = False
        await user.press("y")
        await user.until(lambda: host.fresh == [False, True])
    assert host.launched == [config, config]


@piloted
async def test_continuing_a_finished_run_says_that_there_is_nothing_to_do(job):
    job.attached = True
    async with dashboard(None, host=FakeHost(job.turn("finished"))) as user:
        await user.sees("finished")
        await user.press("end", "c")
        await user.sees("nothing to continue: runs/job/001 has finished")


@pytest.mark.parametrize(("reason", "asked"), [("reached the limit", []), ("stopped by key", ["quit"])])
@piloted
async def test_the_live_run_leaves_only_for_one_that_can_continue(run, job, host, reason, asked):
    job.turn("finished", reason).folder.last.symlink_to(job.folder.checkpoint(200).name)
    async with dashboard(run, host=host) as user:
        await open_(user, "job/001 last.pt")
        await user.sees("saving this run first" if asked else "runs/job/001 has finished. This run goes on")
    assert run.asked == asked


def test_a_runs_final_weights_are_not_offered_as_a_checkpoint(job):
    job.folder.model.touch()
    assert catalog.completions("runs/job/001") == [job.folder.path]
