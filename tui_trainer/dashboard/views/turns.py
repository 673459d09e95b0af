"""The overview's row for each turn."""

from tui_trainer.dashboard.lines import Line, Span, box, fit, gap, key_hint, muted, width_of
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.theme import CURVE_COLOURS
from tui_trainer.run.text import number, rate

_LABELS = (("loss ", "rate ", "gradient norm "), ("loss ", "lr ", "grad "))


def draw_turns(session: Session, width: int, height: int) -> list[Line]:
    """In a box, if the height allows. The figures are those of each turn's last step."""
    steers = session.refusal("lr") is None
    choices = [_columns(session, labels, steers) for labels in _LABELS]
    room = width - 4
    columns = next((one for one in choices if sum(map(_widest, one)) <= room), choices[-1])
    sizes = list(map(_widest, columns))
    spare = room - sum(sizes)
    sizes = [
        sizes[0] + min(spare, 0),
        *(size + min(max(spare, 0) // 3, 8) for size in sizes[1:]),
    ]  # names give way
    rows = [
        [span for cell, size in zip(cells, sizes, strict=True) for span in (*fit(cell, size - 1), gap())]
        for cells in zip(*columns, strict=True)
    ]
    if height < len(rows) + 2:
        return [[gap(), *row] for row in rows[:height]]
    hint = key_hint("n", f"rate keys: {session.turn or 'all turns'}") if steers else []
    return box("turns", rows, width, height, hint)


def _columns(session: Session, labels: tuple[str, str, str], steers: bool) -> list[list[Line]]:
    status, rows = session.status, []
    for index, (turn, factor) in enumerate(status.turns.items()):
        mark = Span("▸ " if steers and turn == session.turn else "  ", "accent")
        loss, norm = (
            number(status.metrics.get(name)) for name in (f"train/{turn}/loss", f"grad_norm/{turn}")
        )
        values = (loss or "-", rate(status.turn_rates.get(turn)), norm or "-")
        cells = [[muted(label), Span(value, "bold")] for label, value in zip(labels, values, strict=True)]
        cells[1].append(Span("" if factor == 1 else f" ×{factor:.3g}", "curve2"))
        rows.append([[mark, Span(turn, f"bold curve{index % CURVE_COLOURS}")], *cells])
    return [list(column) for column in zip(*rows, strict=True)]


def _widest(column: list[Line]) -> int:
    """In steps of four, so that the columns do not move with each digit."""
    return (max(map(width_of, column)) + 4) // 4 * 4
