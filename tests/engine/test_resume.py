from tests.support.training import assert_identical, small_job, train


def test_a_run_stopped_at_every_step_equals_an_unbroken_one():
    unbroken = train(small_job(), run_dir="unbroken")
    for step in range(1, 19):
        assert train(small_job(), at={step: "quit"}, code=75).status.step == step
    assert_identical(train(small_job()), unbroken)
