"""The rows above and below every view: state and progress, tabs, warnings, and the keys."""

from collections.abc import Sequence
from itertools import groupby

from tui_trainer.dashboard.actions import VIEWS, Action
from tui_trainer.dashboard.lines import (
    Line,
    Span,
    crop,
    first_fitting,
    gap,
    joined,
    meter,
    spread,
    tail,
    width_of,
    wrapped,
)
from tui_trainer.dashboard.session import Session
from tui_trainer.run.status import Status
from tui_trainer.run.text import duration

STATE_ROLES = {
    "starting": "accent",
    "running": "good",
    "paused": "warning",
    "finished": "accent",
    "interrupted": "warning",
    "diverged": "bad",
    "failed": "bad",
    "lost": "bad",
}
_DOT = Span(" · ", "frame")


def state_line(session: Session, width: int) -> Line:
    status, role = session.status, STATE_ROLES[session.status.state]
    name = session.label if session.label.startswith(status.name) else status.name
    left = [Span(f" {status.state} ", f"bold reverse {role}"), gap(), Span(tail(name, width // 4), "bold")]
    if session.link.read_only or (session.link.attached and status.live and width >= 100):
        left.append(Span(" read-only" if session.link.read_only else " attached", "muted"))
    room = width - width_of(left) - 3
    epoch, step, time = _epoch(status), _count("step", status.step, status.total_steps), _time(status)
    device = [Span(f"{status.device} {status.precision}", "muted")] if status.device and width >= 140 else []
    stages = [(device, epoch, step, time), (epoch, step, time), (epoch or step, time), (time,)]
    right = first_fitting([joined(parts, _DOT) for parts in stages], room - 13 * bool(status.total_steps))
    if status.total_steps and (bar := room - width_of(right) - 7) >= 4:
        share = status.step / status.total_steps
        left += [gap(2), *meter(share, bar, role), Span(f" {int(min(share, 1) * 100):3d}%", "bold")]
    return spread(left, [*right, gap()], width)


def _count(noun: str, done: int, total: int | None) -> Line:
    """Padded to its final width, so that the bar beside it stands still."""
    end = f"/{total:,}" if total else ""
    return [Span(f"{noun} ", "muted"), Span(f"{done:,}".rjust(len(end) - 1)), Span(end, "muted")]


def _epoch(status: Status) -> Line:
    if not (status.total_epochs or status.epoch):
        return []
    under_way = status.epoch + (status.live and status.state != "starting")
    return _count("epoch", min(under_way, status.total_epochs or under_way), status.total_epochs)


def _time(status: Status) -> Line:
    if status.live and status.activity and status.seconds_left is None:
        return [Span(status.activity, "accent")]
    if status.live and status.seconds_left is not None:
        return [Span(duration(status.seconds_left).rjust(6), "bold"), Span(" left", "muted")]
    return [Span(duration(status.seconds)), Span(" trained", "muted")]


def tabs_line(current: str, width: int) -> Line:
    def tabs(letters: int | None, padding: str) -> Line:
        line = [] if padding else [gap()]
        for number, name in enumerate(VIEWS, 1):
            key, title = str(number), name.capitalize()
            if name == current:
                line.append(Span(f" {number} {title} ", "bold accent selected", key))
            else:
                ending = "" if VIEWS[number:][:1] == (current,) and not padding else " "
                line += [
                    Span(padding + key, "accent", key),
                    Span(f" {title[:letters]}".rstrip() + ending, "muted", key),
                ]
        return line[1:] if current == VIEWS[0] and not padding else line

    return first_fitting([tabs(None, " "), tabs(None, ""), tabs(4, ""), tabs(3, ""), tabs(0, " ")], width)


def banner_lines(session: Session, width: int, most: int) -> list[Line]:
    """What must not be missed, whichever view is open."""
    status = session.status
    texts = [(text, "bad") for text in session.problems.values()]
    if status.state in ("failed", "diverged", "lost"):
        texts.append((status.reason or status.state, "bad"))
    if status.diagnosis and (status.skips.in_a_row or status.state == "diverged"):
        texts.append((status.diagnosis.text, "warning"))
    texts += [(text, "warning") for text in status.alerts.values()]
    lines = [
        [Span("   " if index else " ! ", f"bold reverse {role}"), gap(), *row]
        for text, role in texts
        for index, row in enumerate(wrapped(text[:2000], width - 5, role)[: max(most // len(texts), 1)])
    ]
    return lines[:most]


def keys_line(actions: Sequence[Action], width: int, last: Sequence[Action] = ()) -> Line:
    """As many hints as fit, and in any case those in `last`."""
    ending = joined(_hints(last), gap(2))
    line: Line = []
    for hint in _hints(actions):
        if width_of(line) + width_of(hint) + width_of(ending) + 4 > width:
            break
        line += [gap(2 if line else 1), *hint]
    return spread(line, [*ending, gap()], width)


def _hints(actions: Sequence[Action]) -> list[Line]:
    """Neighbours with one label share a hint, as the two keys for zooming do."""
    hints = []
    for label, group in groupby((action for action in actions if action.label), lambda action: action.label):
        keys = [Span(action.key_name, "bold accent", action.key) for action in group]
        hints.append([*keys, Span(f" {label}", "muted", keys[-1].key)])
    return hints


def notice_line(notice: Line, width: int) -> Line:
    return crop([gap(), *notice], width)
