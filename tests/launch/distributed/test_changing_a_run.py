from tests.launch.distributed.support import assert_alike, part, plain_job
from tests.support.training import train


def test_a_wrong_monitor_costs_no_step_on_two_ranks(two):
    config = plain_job(callbacks={"score": part("OwnScore")})
    failed = two.train(config, "monitor={name: scor, mode: max}", run_dir="run", code=2)
    assert "did you mean score?" in failed.ending.reason
    assert failed.folder.checkpoint_steps()[-1] == failed.status.step > 0
    assert_alike(two.train(config, run_dir="run"), two.train(config, run_dir="whole"))


def test_two_ranks_take_new_metrics_a_monitor_and_drop_last_as_one_does(two):
    changes = ("metrics=[accuracy]", "monitor=val/accuracy", "data.drop_last=true", "final_weights=best")
    start = ("metrics=[]", "evaluation.at_start=true")
    step = two.train(plain_job(4), *start, run_dir="two", at={3: "quit"}, code=75).status.step
    train(plain_job(8), *start, run_dir="one", at={step: "quit"}, code=75)
    together, alone = two.train(None, *changes, resume="two"), train(None, *changes, resume="one")
    assert_alike(together, alone)
    assert together.status.best.step == alone.status.best.step > step
