from tui_trainer.run import events, text


def test_users_text_cannot_act_on_a_terminal():
    assert text.printable("ü\t\x1b[2J\r\x9b\u202e\udcff\n") == "ü\t\\x1b[2J\\r\\x9b\\u202e\\udcff\n"


def test_figures_are_spelled_for_people():
    numbers = (None, 0, 0.123456, 999.96, 1.5e-7, float("nan"))
    assert list(map(text.number, numbers)) == ["-", "0", "0.1235", "1000", "1.50e-7", "nan"]
    assert list(map(text.duration, (59.6, 3660, 90000))) == ["1m 00s", "1h 01m", "1d 1h"]
    assert list(map(text.size, (999, 999.5, 2.5e12))) == ["999 B", "1 kB", "2.5 TB"]


MANY = {"lr": 1e-5, "train/loss": 0.5, "val/loss": 0.25, "val/accuracy": 0.75, "val/map": 0.125}
MANY |= {f"val/ap/{number}": 0.5 for number in range(300)} | {f"lr/{n}": 1e-5 * (n + 1) for n in range(20)}


def narrated(event, width):
    narrator = text.Narrator()
    plan = dict.fromkeys(["total_steps", "total_epochs", "steps_per_epoch", "device", "precision"])
    narrator.describe(events.Plan(monitor="val/map", modes={}, **plan))
    narrator.describe(events.Evaluated(epoch=1, seconds=0, cause="request", values=MANY))
    return narrator.describe(event, width)[1]


def test_a_line_that_is_too_long_keeps_what_matters_most():
    epoch = events.EpochEnded(step=9, epoch=1, values=MANY, seconds=0)
    expected = "epoch 1  step 9  val/map 0.1250  train/loss 0.5000  val/loss 0.2500  lr/19 0.0002  lr 1e-5  "
    assert narrated(epoch, 120) == expected + "val/accuracy 0.7500  +319"
    assert text.describe(epoch)[1].count("val/ap/") == 300  # as the log has it
    row = events.Scored(
        epoch=1, values=MANY, seconds=0, best=True, samples_per_second=3, tokens_per_second=12345
    )
    assert narrated(row, 120).endswith("  12,300 tokens/s  best")
    answer = events.Answered(id="", command="eval", source="ctl", ok=True, text=text.figures(MANY))
    for event in (epoch, row, answer):
        for width in range(45, 200, 7):
            assert len(line := narrated(event, width)) <= width and "val/map 0.1250" in line


def test_a_sample_takes_one_line():
    sample = events.Sample(step=3, name="a", text="x\nfinished at step 3\u2028\x1b" + "長" * 9999)
    line = text.printable(narrated(sample, 60))
    assert line == "step 3  a: x\\nfinished at step 3\\u2028\\x1b" + "長" * 7 + "..."
