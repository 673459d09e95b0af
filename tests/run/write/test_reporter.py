from tui_trainer.run.events import Scalars
from tui_trainer.run.write.reporter import Pace


def test_the_speed_is_recent_and_the_time_left_looks_further_back():
    pace = Pace()
    for step, seconds in ((0, 0), (100, 100), (140, 110), (180, 120)):
        pace.add(
            Scalars(
                step=step,
                first_step=0,
                epoch=1,
                samples=80,
                started=0,
                ended=seconds,
                tokens=10 * 80,
                columns={},
            )
        )
    assert pace.speed() == (4, 8, 80)
    assert pace.seconds_left(360) == 120
