from hypothesis import given
from hypothesis import strategies as st

from tests.run.tools import begin, end
from tui_trainer.run.events import Scalars, Segment
from tui_trainer.run.folder import Identity, RunFolder
from tui_trainer.run.read.history import history


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 99)), min_size=1, max_size=5))
def test_the_history_is_that_of_the_surviving_line(tmp_path_factory, moves):
    """Each move takes some steps, and then goes back to any earlier point, also of an abandoned line."""
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    folder.write_identity(Identity.new("run"))
    recorder = begin(folder)
    recorder.open_segment(Segment(cause="start", parent=None, inherited=0, epoch=0))
    line, points = [], []
    for steps, back in moves:
        for _ in range(steps):
            line = [*line, float(len(points))]
            recorder.log_step(len(line), 1, 1, 0.0, {"loss": line[-1]})
            points.append((recorder.mark(), line))
        (parent, inherited), line = points[back % len(points)]
        recorder.open_segment(
            Segment(cause="rewind", parent=parent, inherited=inherited, step=len(line), epoch=0)
        )
    end(recorder)
    assert [(row.step, row.value) for row in history(folder.journal)] == list(enumerate(line, 1))
    assert (recorder.status().step, recorder.status().metrics) == (len(line), {"loss": line[-1]})


def test_a_history_needs_no_journal():
    class InMemory:
        def events(self, kinds=None, offset=0):
            block = {"epoch": 1, "samples": 0, "started": 0, "ended": 1, "columns": {"loss": [0.5, 0.25]}}
            events = [Scalars(first_step=10, step=20, steps=[10, 20], **block)]
            return (event for event in events[offset:] if kinds is None or type(event) in kinds)

    assert list(history(InMemory())) == [(10, 1, "loss", 0.5), (20, 1, "loss", 0.25)]
