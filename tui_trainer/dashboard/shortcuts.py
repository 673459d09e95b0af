"""The one table of keys. The footer, the help and the command palette are all made from it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from textual.keys import format_key

# In the order of their keys, each with its title for a narrow terminal. `views/NAME.py` has the view.
SHORT_TITLES = {
    "overview": "Main",
    "charts": "Charts",
    "compare": "Comp",
    "model": "Model",
    "system": "Sys",
    "checkpoints": "Saves",
    "config": "Conf",
    "log": "Log",
    "samples": "Text",
}
VIEWS = tuple(SHORT_TITLES)


def key_name(key: str) -> str:
    return key if key == "enter" else format_key(key)  # few fonts have its symbol


class Shortcut(NamedTuple):
    scope: str  # where it works: the app, a screen, a view, or a part that views share
    keys: str  # as Textual spells them; the first is the one shown
    call: str  # `pause` is the method `action_pause` of whatever the page names for the scope
    label: str  # in the footer, unless empty
    help: str
    command: str = ""  # that the run must take, for the key to be offered

    @property
    def key(self) -> str:
        return self.keys.split(",")[0]


SHORTCUTS = (
    Shortcut("run", "s", "send('save')", "save", "Save a checkpoint", "save"),
    Shortcut("run", "p", "pause", "pause", "Pause or continue", "pause"),
    Shortcut("run", "l", "rate('0.5x')", "halve lr", "Halve the learning rate", "lr"),
    Shortcut("run", "n", "next_turn", "turn", "Choose the turn that the rate keys act on, or all", "lr"),
    Shortcut("run", "x", "stop", "stop", "Stop early: evaluate, and write the final weights", "stop"),
    Shortcut("run", "o", "app.open", "open", "Open a config or a checkpoint"),
    Shortcut("run", "d", "app.detach", "detach", "Detach: give the shell back and leave it training"),
    Shortcut("run", "L", "set_rate", "set lr", "Set the learning rate, or undo the last change", "lr"),
    Shortcut("run", "e", "send('eval')", "eval", "Evaluate now", "eval"),
    Shortcut("run", "r", "rewind", "rewind", "Rewind to a checkpoint", "rewind"),
    Shortcut("run", "i", "input", "input", "Type a line for the script to read", "input"),
    Shortcut("run", "c", "compare", "compare", "Overlay another run, or take one away"),
    Shortcut("run", "q", "quit", "quit", "Save and quit; an attached dashboard just closes"),
    Shortcut("run", "escape", "back", "", "Go back"),
    *(
        Shortcut("views", str(number), f"view('{name}')", "", f"{name.capitalize()} view")
        for number, name in enumerate(VIEWS, 1)
    ),
    Shortcut("views", "tab", "next_view(1)", "", "Next view"),
    Shortcut("views", "shift+tab", "next_view(-1)", "", "Previous view"),
    Shortcut("screen", "question_mark", "help", "help", "Help"),
    Shortcut("screen", "t", "next_theme", "", "Switch the theme: dark, light, or the terminal's colours"),
    Shortcut("screen", "ctrl+p", "palette", "", "Command palette"),
    Shortcut("app", "ctrl+l", "repaint", "", "Draw the screen again"),
    Shortcut("app", "ctrl+c,ctrl+q", "leave", "", "Save and quit without asking (also ctrl+q)"),
    Shortcut("list", "up,k", "move(-1)", "", "Up"),
    Shortcut("list", "down,j", "move(1)", "", "Down"),
    Shortcut("list", "pageup", "page(-1)", "", "A page up"),
    Shortcut("list", "pagedown", "page(1)", "", "A page down"),
    Shortcut("list", "home", "jump(-1)", "", "To the first"),
    Shortcut("list", "end", "jump(1)", "", "To the last"),
    Shortcut("chart", "g", "log_scale", "log scale", "Log scale on or off"),
    Shortcut("chart", "m", "smooth", "smoothing", "More smoothing, then none"),
    Shortcut("chart", "a", "axis", "x axis", "Steps, epochs or time on the x axis"),
    Shortcut("overview", "v", "values", "values", "List the latest value of every name, and chart one"),
    Shortcut("charts", "enter", "enlarge", "enlarge", "Enlarge the chart, or go back to the grid"),
    Shortcut("charts", "slash", "filter", "filter", "Filter the charts by name"),
    Shortcut("charts", "left", "across(-1)", "cursor", "The chart on the left; enlarged, move the cursor"),
    Shortcut("charts", "right", "across(1)", "cursor", "The chart on the right; enlarged, move the cursor"),
    Shortcut("enlarged", "plus,equals_sign", "zoom(0.5)", "zoom", "Zoom in, around the cursor"),
    Shortcut("enlarged", "minus", "zoom(2)", "zoom", "Zoom out"),
    Shortcut("enlarged", "left_square_bracket,shift+left", "pan(-0.25)", "pan", "Pan to the left"),
    Shortcut("enlarged", "right_square_bracket,shift+right", "pan(0.25)", "pan", "Pan to the right"),
    Shortcut("enlarged", "0", "whole", "all", "Show the whole run"),
    Shortcut("compare", "left", "metric(-1)", "metric", "Compare by the previous metric"),
    Shortcut("compare", "right", "metric(1)", "metric", "Compare by the next metric"),
    Shortcut("model", "v", "next_picture", "pictures", "Next confusion matrix or image, then the layers"),
    Shortcut("picture", "left", "turn(-1)", "step", "The image before this one"),
    Shortcut("picture", "right", "turn(1)", "step", "The image after this one"),
    Shortcut("picture", "left_square_bracket", "turn(-10)", "by ten", "Ten times as far back"),
    Shortcut("picture", "right_square_bracket", "turn(10)", "by ten", "Ten times as far on"),
    Shortcut("picture", "0", "newest", "", "Follow the newest image"),
    Shortcut(
        "picture", "enter", "restore", "go back to it", "Go back to the last checkpoint up to this image"
    ),
    Shortcut("system", "P", "profile", "profile", "Profile the next steps", "profile"),
    Shortcut("system", "v", "operations", "operations", "The last profile's costliest operations, or back"),
    Shortcut("checkpoints", "space", "pin", "pin", "Pin against rotation, or unpin", "pin"),
    Shortcut("checkpoints", "enter", "restore", "go back to it", "Rewind to it, or continue from it"),
    Shortcut("config", "enter", "edit", "change", "Change this setting in the live run", "set"),
    Shortcut("config", "slash", "filter", "filter", "Filter the settings"),
    Shortcut("log", "slash", "filter", "search", "Search the whole log"),
    Shortcut("samples", "left", "turn(-1)", "step", "The samples before these"),
    Shortcut("samples", "right", "turn(1)", "step", "The samples after these"),
    Shortcut("samples", "left_square_bracket", "turn(-10)", "by ten", "Ten times as far back"),
    Shortcut("samples", "right_square_bracket", "turn(10)", "by ten", "Ten times as far on"),
    Shortcut("samples", "0", "newest", "", "Follow the newest samples"),
    Shortcut("samples", "slash", "filter", "filter", "Filter the samples by name"),
    Shortcut("sweep", "enter", "look", "open", "Open the trial's own dashboard; esc comes back"),
    Shortcut("sweep", "D,delete", "drop", "drop", "Drop the trial, and go on with the others", "drop"),
    Shortcut("sweep", "x", "stop", "stop sweep", "Stop the sweep", "stop"),
    Shortcut("sweep", "p", "pause", "pause", "Pause or continue all trials", "pause"),
    Shortcut("sweep", "s", "save", "", "Save a checkpoint of each running trial", "save"),
    Shortcut("sweep", "d", "app.detach", "detach", "Detach: give the shell back and leave it training"),
    Shortcut("sweep", "left", "key(-1)", "other keys", "The score against the swept key before"),
    Shortcut("sweep", "right", "key(1)", "other keys", "The score against the next swept key"),
    Shortcut("sweep", "g", "log_scale", "log scale", "Log scale on or off"),
    Shortcut("sweep", "q", "quit", "quit", "Save and quit; an attached dashboard just closes"),
    Shortcut("sweep", "escape", "back", "", "Go back"),
    Shortcut("start", "enter", "choose", "open", "Train the config, or look at the run"),
    Shortcut("start", "c", "continue", "continue", "Continue training the run"),
    Shortcut("start", "space", "mark", "compare", "Mark the run, to compare, tag or delete the marked ones"),
    Shortcut("start", "o", "app.open", "other file", "Open a config or a checkpoint by its path"),
    Shortcut("start", "q", "app.leave", "quit", "Quit"),
    Shortcut("runs", "s", "sort", "sort", "Sort the runs by a score, a column or a setting"),
    Shortcut("runs", "slash", "filter", "filter", "Filter by name, state, tag or KEY=VALUE"),
    Shortcut("runs", "number_sign", "tag", "tag", "Add tags, or take them off"),
    Shortcut("runs", "D,delete", "delete", "delete", "Delete the run or its spare checkpoints, after asking"),
    Shortcut("runs", "escape", "clear", "", "Clear the filter, and then the marks"),
)


# Another help for some calls. An empty one takes the key out of the footer, the help and the palette.
FOR_A_SCRIPT = {
    "operations": "",
    "stop": "Save, and stop the script",
    "restore": "",
    "axis": "Steps or time on the x axis",
}
FOR_A_TRIAL = {"quit": "Back to the sweep"}
FOR_TENSORBOARD = {"operations": "", "app.detach": "", "quit": "Close", "axis": FOR_A_SCRIPT["axis"]}


def shortcuts_in(*scopes: str) -> list[Shortcut]:
    return [row for scope in scopes for row in SHORTCUTS if row.scope == scope]


def relabelled(shortcuts: Iterable[Shortcut], labels: dict[str, str]) -> list[Shortcut]:
    """With other labels for some keys. An empty one takes the key out of the footer."""
    return [row._replace(label=labels.get(row.key, row.label)) for row in shortcuts]


def neighbour(ring: Sequence[str], current: str, offset: int = 1) -> str:
    """For the keys that go round a list of choices."""
    return ring[(ring.index(current) + offset) % len(ring)]
