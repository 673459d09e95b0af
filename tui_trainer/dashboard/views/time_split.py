"""For the System view: the parts of a step's time, and a profile's costliest operations."""

from collections.abc import Sequence
from itertools import pairwise

from tui_trainer.dashboard.lines import Line, Span, fit, gap, meter, muted, wrapped
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.widgets import Column, Rows
from tui_trainer.run import text
from tui_trainer.run.events import Profiled, Timing
from tui_trainer.run.timings import bottleneck, parts_of, recent, seconds_of

_ROLES = {"data": "curve1", "evaluation": "curve2", "saving": "curve3", "other": "muted"}
_MOST_PARTS = 14
_FIGURES_WIDTH = 14
_LEAST_BAR = 6


def time_lines(session: Session, width: int, height: int) -> list[Line]:
    """Where rows are short, the smallest parts go."""
    if session.status.watched:
        return [[muted("only the script knows")]]
    timings = recent(session.history.facts.timings)
    if not (total := sum(map(seconds_of, timings))) > 0:
        return [[muted("not measured yet" if session.status.live else "not measured")]]
    cause = bottleneck(session.history.facts.timings)
    advice = wrapped(cause.advice if cause else "", width, "warning")
    parts = parts_of(timings)
    largest = sorted(parts, key=lambda part: -part.seconds)[: min(max(height - len(advice), 1), _MOST_PARTS)]
    steps = sum(timing.steps for timing in timings)
    speed = steps / total or next(filter(None, reversed(speeds(timings))), None)
    label = min(max(10, *(text.cells(part.name) for part in largest)), width - _FIGURES_WIDTH - _LEAST_BAR)
    lines = []
    for name, seconds, is_callback in (part for part in parts if part in largest):
        share, role = seconds / total, "accent" if is_callback else _ROLES.get(name, "curve0")
        each = text.moment(share / speed).rjust(9) if speed else ""
        bar = meter(share, width - label - 1 - _FIGURES_WIDTH, role)
        title = fit([Span(name, "accent" if is_callback else "")], label)
        lines.append([*title, gap(), *bar, Span(f"{share:5.0%}", "bold"), muted(each)])
    return lines + advice


def speeds(timings: Sequence[Timing]) -> list[float | None]:
    """Steps a second, from each timing to the next."""
    return [
        steps / seconds_of(now) if steps >= 0 and seconds_of(now) > 0 else None
        for before, now in pairwise(timings)
        if before.segment == now.segment
        for steps in [now.steps or now.step - before.step]
    ]


def operations(session: Session, width: int) -> Rows:
    profile, pending = session.history.facts.latest(Profiled), session.notices.pending.values()
    if (is_asked := any(command.action == "profile" for command in pending)) or profile is None:
        return Rows("profile", [], [], empty="profiling the next steps" if is_asked else "no profile")
    columns = [Column("share", True), Column("a step", True), Column("calls", True, 1)]
    columns.append(Column(f"operation, by its own {profile.on} time", least=16))
    title = f"profile of {text.plural(profile.steps, 'step')} up to {profile.step:,}"
    caption = muted(profile.file or "no trace") if width >= 70 else ""
    return Rows(title, columns, text.operation_rows(profile), caption=caption)
