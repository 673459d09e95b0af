"""The overview's row of numbers: is it learning, is it healthy, how fast does it go, is it safe."""

from collections.abc import Sequence
from typing import NamedTuple

from tui_trainer.dashboard.lines import Line, Span, beside, box, first_fitting, fit, gap, shares, width_of
from tui_trainer.dashboard.session import Session
from tui_trainer.run.events import Timing
from tui_trainer.run.status import Status
from tui_trainer.run.text import duration, number, plural, rate

_LOADER_BOUND = 0.3


class Tile(NamedTuple):
    titles: tuple[str, ...]  # from long to short
    value: Line
    extra: Line  # follows the value where there is room
    detail: Line  # a second row, in tall windows


def draw_vitals(session: Session, width: int, height: int) -> list[Line]:
    status = session.status
    tiles = [_best(status), _rate(status), _speed(session), _health(status), _saved(status)]
    if height >= 4:
        sizes = shares(
            width, [max(len(t.titles[-1]) + 2, width_of(t.value), width_of(t.detail), 16) + 4 for t in tiles]
        )
        return beside([_boxed(tile, size) for tile, size in zip(tiles, sizes, strict=True)])
    return _strip(tiles, width) if height == 3 else _bare(tiles, width)


def _columns(tiles: list[Tile], width: int, spacing: int) -> list[tuple[Line, Line, int]]:
    """Each tile's title, value and width. Extras, then long titles, are let in while there is room."""
    sizes = [max(len(tile.titles[-1]), width_of(tile.value), 8) + spacing for tile in tiles]
    extras = [(index, width_of(tile.value + tile.extra)) for index, tile in enumerate(tiles)]
    titles = [(index, len(tile.titles[0])) for index, tile in enumerate(tiles)]
    for index, wanted in (titles[0], *extras, *titles):
        more = wanted + spacing - sizes[index]
        sizes[index] += more if 0 < more <= width - sum(sizes) else 0
    return [
        (
            _title(tile, size - spacing),
            first_fitting([tile.value + tile.extra, tile.value], size - spacing),
            size,
        )
        for tile, size in zip(tiles, shares(width, sizes), strict=True)
    ]


def _strip(tiles: list[Tile], width: int) -> list[Line]:
    """One box, with the titles along its upper edge."""
    top, values = [Span("╭─", "frame")], [gap()]
    for title, value, size in _columns(tiles, width - 3, 3):
        top += [gap(), *title, gap(), Span("─" * (size - width_of(title) - 2), "frame")]
        values += fit(value, size)
    return [[*top, Span("╮", "frame")], *box("", [[*values[:-1], Span(values[-1].text[:-2])]], width, 3)[1:]]


def _bare(tiles: list[Tile], width: int) -> list[Line]:
    blocks = [[fit(title, size), fit(value, size)] for title, value, size in _columns(tiles, width, 2)]
    return [[gap(), *line[:-1]] for line in beside(blocks)]


def _title(tile: Tile, width: int) -> Line:
    return first_fitting([[Span(title, "muted")] for title in tile.titles], width)


def _boxed(tile: Tile, width: int) -> list[Line]:
    return box("".join(span.text for span in _title(tile, width - 6)), [tile.value, tile.detail], width, 4)


def _muted(text: str) -> Line:
    return [Span(text, "muted")]


def _best(status: Status) -> Tile:
    titles = (f"best {(status.monitor or '')[-28:]}".strip(), "best")
    if (best := status.best) is None:
        return Tile(titles, _muted("-"), [], _muted("not evaluated yet"))
    value = [Span(number(best.value), "bold good")]
    return Tile(
        titles, value, _muted(f" ep {best.epoch:,}"), _muted(f"epoch {best.epoch:,}, step {best.step:,}")
    )


def has_no_rate(status: Status) -> bool:
    """Some optimizers work out their own step sizes. Only a first step shows it."""
    return bool(status.step) and status.lr is None and "lr" not in status.metrics


def _rate(status: Status) -> Tile:
    if has_no_rate(status):
        return Tile(("learning rate", "lr"), _muted("none"), [], _muted("up to the optimizer"))
    # A finished run has no next step, for which a schedule would often give 0.
    value = [Span(rate(status.metrics.get("lr") if status.state == "finished" else status.lr), "bold")]
    if status.lr_factor == 1:
        return Tile(("learning rate", "lr"), value, [], _muted("as configured"))
    factor = Span(f"×{status.lr_factor:.3g}", "curve2")
    cause = f", {plural(status.rollbacks, 'rollback')}" if status.rollbacks else " by hand"
    return Tile(("learning rate", "lr"), value, [gap(), factor], [factor, *_muted(cause)])


def loader_share(timings: Sequence[Timing]) -> float | None:
    """The share of the steps' time spent waiting for data, if that is what holds the run back."""
    data, compute = sum(timing.data for timing in timings), sum(timing.compute for timing in timings)
    return data / (data + compute) if data > _LOADER_BOUND * (data + compute) else None


def _speed(session: Session) -> Tile:
    status, titles = session.status, ("samples/s",)
    if status.state != "running" or status.samples_per_second is None:
        return Tile(titles, _muted("-"), [], _muted(status.activity or f"{duration(status.seconds)} trained"))
    value = [Span(three_digits(status.samples_per_second), "bold")]
    if status.activity:
        return Tile(
            titles,
            value,
            [Span(f" {status.activity.split()[0]}", "accent")],
            [Span(status.activity, "accent")],
        )
    if share := loader_share(list(session.history.facts.timings)[-10:]):
        return Tile(
            titles, value, [Span(" loader!", "warning")], [Span(f"{share:.0%} waiting for data", "warning")]
        )
    return Tile(titles, value, [], _muted(f"{three_digits(status.steps_per_second or 0)} steps/s"))


def three_digits(speed: float) -> str:
    """Further ones only flicker."""
    return f"{float(f'{speed:.3g}'):,.0f}" if speed >= 100 else f"{speed:.3g}"


def _health(status: Status) -> Tile:
    skips = status.skips
    counts = ((skips.loss, "warning"), (skips.gradient, "warning"), (skips.in_a_row, "bad"))
    loss, gradient, streak = (
        Span(f"{count:,}", f"bold {role if count else 'good'}") for count, role in counts
    )
    slash = Span(" / ", "frame")
    detail = f"{plural(status.skipped_steps, 'step')} skipped" if status.skipped_steps else "no step skipped"
    titles = ("NaN loss/grad/in a row", "NaN loss/grad/row")
    return Tile(titles, [loss, slash, gradient, slash, streak], [], _muted(detail))


def _saved(status: Status) -> Tile:
    titles = ("checkpoint", "saved")
    if status.checkpoint_step is None or status.checkpoint_time is None:
        return Tile(titles, _muted("none yet" if status.live else "none"), [], [])
    step = f"step {status.checkpoint_step:,}"
    if not status.live:
        return Tile(titles, [Span(step, "bold")], [], _muted("the last one"))
    return Tile(titles, [Span(age(status.updated - status.checkpoint_time), "bold")], [], _muted(step))


def age(seconds: float) -> str:
    """In coarse steps, so that a paused dashboard has next to nothing to send."""
    if seconds < 60:
        return f"{seconds // 5 * 5:.0f}s ago" if seconds >= 5 else "just now"
    return f"{seconds // 60:.0f}m ago" if seconds < 3600 else f"{duration(seconds)} ago"
