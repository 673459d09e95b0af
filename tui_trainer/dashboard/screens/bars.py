"""The rows above and below a screen's body: state and progress, tabs, warnings, and the keys."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from tui_trainer.dashboard.lines import (
    Line,
    Span,
    first_fitting,
    gap,
    joined,
    meter,
    muted,
    spread,
    tail,
    width_of,
    wrapped,
)
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.shortcuts import SHORT_TITLES, VIEWS, Shortcut, key_name, relabelled, shortcuts_in
from tui_trainer.dashboard.theme import STATE_ROLES, overlay_role
from tui_trainer.run.outcome import FAILED
from tui_trainer.run.status import STALL_ALERT, Status
from tui_trainer.run.text import duration

_DOT = Span(" · ", "frame")


def state_line(session: Session, width: int) -> Line:
    status, role = session.status, STATE_ROLES[session.status.shown_state]
    name = session.label if session.label.startswith(status.name) else status.name
    name = session.link.folder.path.name if session.in_sweep else name
    if (members := status.members) is not None and members.current is not None:
        place = members.numbers.index(members.current) + 1
        name = f"{name if session.in_sweep else status.name} {members.kind} {place}/{len(members.numbers)}"
    left = [
        Span(f" {status.shown_state} ", f"bold reverse {role}"),
        gap(),
        Span(tail(name, width // 4), "bold"),
    ]
    if session.link.read_only or (session.link.attached and status.live and width >= 100):
        left.append(Span(" read-only" if session.link.read_only else " attached", "muted"))
    room = width - width_of(left) - 3
    epoch, step, time = _epoch(status), _count("step", status.step, status.total_steps), _time(status)
    device = muted(f"{status.device} {status.precision}" if status.device and width >= 140 else "")
    stages = [(device, epoch, step, time), (epoch, step, time), (epoch or step, time), (time,)]
    right = first_fitting([joined(one, _DOT) for one in stages], room - 11 if status.total_steps else room)
    if status.total_steps and (bar := room - width_of(right) - 7) >= 4:
        share = status.step / status.total_steps
        left += [gap(2), *meter(share, bar, role), Span(f" {int(min(share, 1) * 100):3d}%", "bold")]
    return spread(left, [*right, gap()], width)


def _count(noun: str, done: int, total: int | None) -> Line:
    """Padded to its final width, so that the bar beside it stands still."""
    end = f"/{total:,}" if total else ""
    return [muted(f"{noun} "), Span(f"{done:,}".rjust(len(end) - 1)), muted(end)]


def _epoch(status: Status) -> Line:
    ends_within_one = status.total_steps and status.total_steps < (status.steps_per_epoch or 0)
    if not status.epoch and (ends_within_one or not status.total_epochs):
        return []
    under_way = status.epoch + (status.live and status.state != "starting")
    return _count("epoch", min(under_way, status.total_epochs or under_way), status.total_epochs)


def _time(status: Status) -> Line:
    if status.live and status.activity and status.seconds_left is None:
        return [Span(status.activity, "accent")]
    if status.live and status.seconds_left is not None:
        return [Span(duration(status.seconds_left).rjust(6), "bold"), muted(" left")]
    return [Span(duration(status.seconds)), muted(" trained")]


def tabs_line(current: str, width: int) -> Line:
    def tabs(titles: Iterable[str], ending: str, between: str = " ") -> Line:
        line = []
        for number, (name, title) in enumerate(zip(VIEWS, titles, strict=True), 1):
            key, text = ("bold accent selected",) * 2 if name == current else ("accent", "muted")
            line += [
                Span(f" {number}", key, str(number)),
                Span(f"{between}{title}{ending}", text, str(number)),
            ]
        return line

    full = [name.capitalize() for name in VIEWS]
    shorter = [title.replace("Checkpoints", "Saves") for title in full]
    short = SHORT_TITLES.values()
    return first_fitting(
        [tabs(full, " "), tabs(shorter, " "), tabs(shorter, ""), tabs(short, ""), tabs(short, "", "")], width
    )


def banner_lines(
    session: Session, width: int, most: int, *, diagnosis: bool = False, has_views: bool = True
) -> list[Line]:
    """What must not be missed, whichever view is open."""
    status = session.status
    texts = [(text, "bad") for text in session.problems.values()]
    if status.state in ("failed", "diverged", "lost"):
        more = (
            f" (more in the log: {VIEWS.index('log') + 1})"
            if has_views and status.exit_code == FAILED
            else ""
        )
        texts.append(((status.reason or status.state) + more, "bad"))
    if diagnosis and status.diagnosis and (status.skips.in_a_row or status.state == "diverged"):
        texts.append((status.diagnosis.text, "warning"))
    texts += [(text, "bad" if key == STALL_ALERT else "warning") for key, text in status.alerts.items()]
    lines = [
        [Span("   " if index else " ! ", f"bold reverse {role}"), gap(), *row]
        for text, role in texts
        for index, row in enumerate(wrapped(text[:2000], width - 5, role)[: max(most // len(texts), 1)])
    ]
    return lines[:most]


def run_labels(session: Session) -> dict[str, str]:
    """For the keys whose effect depends on how the run stands."""
    return {
        "p": "continue" if session.status.state == "paused" else "pause",
        "l": f"halve lr {session.turn or ''}".strip(),
        "d": "detach" if session.trains_here else "",
        "q": "to sweep" if session.in_sweep else "close" if session.link.attached else "quit",
    }


def footer_lines(session: Session, own: Sequence[Shortcut], width: int, height: int) -> list[Line]:
    """The run's keys, under those of the view. The answer to a key takes the upper row for a while."""
    usable = relabelled(session.offered("run"), run_labels(session))
    leave = [row for row in usable if row.call == "quit"]
    steering = [row for row in usable if row.key not in {other.key for other in (*own, *leave)}]
    notice = session.notices.line()
    if height == 1:
        return [notice or keys_line([*own, *steering], width, leave)]
    lower, upper = keys_line(steering, width, leave), _fitting(_hints(own), width - 2)
    shown = {span.key for span in lower + upper}
    rest = _hints([row for row in steering if row.key not in shown])
    legend = [[Span(f"━ {other.label}", overlay_role(index))] for index, other in enumerate(session.overlays)]
    extra = _fitting(legend or rest, width - width_of(upper) - 5)
    return [notice or spread([gap(), *upper], [*extra, gap()], width), lower]


def keys_line(shortcuts: Sequence[Shortcut], width: int, leave: Sequence[Shortcut] | None = None) -> Line:
    """As many hints as fit. With `leave`, in any case those for leaving and for help."""
    ending = [] if leave is None else joined(_hints([*leave, *shortcuts_in("screen")]), gap(2))
    return spread(
        [gap(), *_fitting(_hints(shortcuts), width - width_of(ending) - 4)], [*ending, gap()], width
    )


def _hints(shortcuts: Sequence[Shortcut]) -> list[Line]:
    """Neighbours with one label share a hint, as the two keys for zooming do."""
    found = []
    for label, group in groupby((row for row in shortcuts if row.label), lambda row: row.label):
        keys = [Span(key_name(row.key), "bold accent", row.key) for row in group]
        found.append([*keys, Span(f" {label}", "muted", keys[-1].key)])
    return found


def _fitting(parts: list[Line], width: int) -> Line:
    return first_fitting([joined(parts[:count], gap(2)) for count in range(len(parts), -1, -1)], width)
