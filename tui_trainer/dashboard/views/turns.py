"""The overview's row for each turn."""

from tui_trainer.dashboard.lines import Line, Span, box, fit, gap, key_hint, muted
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.theme import CURVE_COLOURS
from tui_trainer.run.text import number, rate

_WIDE = 70


def draw_turns(session: Session, width: int, height: int) -> list[Line]:
    """In a box, if the height allows. The figures are those of each turn's last step."""
    status, steers = session.status, session.refusal("lr") is None
    margin = min(max(map(len, status.turns), default=0), 16) + 2
    loss, lr, norm = ("loss ", "rate ", "gradient norm ") if width >= _WIDE else ("loss ", "lr ", "grad ")
    rows: list[Line] = []
    for index, (turn, factor) in enumerate(status.turns.items()):
        steered = Span("" if factor == 1 else f" ×{factor:.3g}", "curve2")
        cells = [
            [muted(loss), Span(number(status.metrics.get(f"train/{turn}/loss")) or "-", "bold")],
            [muted(lr), Span(rate(status.turn_rates.get(turn)), "bold"), steered],
            [muted(norm), Span(number(status.metrics.get(f"grad_norm/{turn}")) or "-", "bold")],
        ]
        size = min((width - margin - 6) // 3, 28)
        name = [Span("▸ " if steers and turn == session.turn else "  ", "accent")]
        name += fit([Span(turn, f"bold curve{index % CURVE_COLOURS}")], margin)
        rows.append([*name, *(span for cell in cells for span in fit(cell, size))])
    if height < len(rows) + 2:
        return [[gap(), *row] for row in rows[:height]]
    hint = key_hint("n", f"rate keys: {session.turn or 'all turns'}") if steers else []
    return box("turns", rows, width, height, hint)
