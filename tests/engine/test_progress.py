from tui_trainer.engine.progress import Timer


def test_the_timings_add_up_to_the_runs_clock():
    emitted, seconds = [], 0.0
    timer = Timer(emitted.append)
    for step in range(8):
        seconds = 0.0 if step == 5 else seconds + 1  # a rewind
        timer.add("saving", 0.0625)
        timer.add("evaluation", 0.125)
        timer.add("data", 0.25)
        timer.report_if_due(seconds)
    parts = [(timing.data, timing.compute, timing.evaluation, timing.saving) for timing in emitted]
    assert parts == [(0.5, 1.125, 0.25, 0.125)] * 3
