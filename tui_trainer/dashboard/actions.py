"""The one table of actions. The keys, the footer, help and the command palette are all made from it."""

from collections.abc import Iterable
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
}
VIEWS = tuple(SHORT_TITLES)


def key_name(key: str) -> str:
    return key if key == "enter" else format_key(key)  # few fonts have its symbol


class Action(NamedTuple):
    scope: str  # where it works: the app, a screen, a view, or a part that views share
    keys: str  # as Textual spells them; the first is the one shown
    call: str  # `pause` is the method `action_pause` of whatever the page names for the scope
    label: str  # in the footer, unless empty
    help: str
    command: str = ""  # that the run must take, for the key to be offered

    @property
    def key(self) -> str:
        return self.keys.split(",")[0]

    @property
    def key_name(self) -> str:
        return key_name(self.key)


ACTIONS = (
    Action("run", "s", "send('save')", "save", "Save a checkpoint", "save"),
    Action("run", "p", "pause", "pause", "Pause or continue", "pause"),
    Action("run", "l", "send('lr 0.5x')", "halve lr", "Halve the learning rate", "lr"),
    Action("run", "x", "stop", "stop", "Stop early: evaluate, and write the final weights", "stop"),
    Action("run", "o", "app.open", "open", "Open a config or a checkpoint"),
    Action("run", "d", "app.detach", "detach", "Detach: give the shell back and leave it training"),
    Action("run", "L", "set_rate", "set lr", "Set the learning rate, or undo the last change", "lr"),
    Action("run", "e", "send('eval')", "eval", "Evaluate now", "eval"),
    Action("run", "r", "rewind", "rewind", "Rewind to a checkpoint", "rewind"),
    Action("run", "c", "compare", "compare", "Overlay another run, or take one away"),
    Action("run", "q", "quit", "quit", "Save and quit; an attached dashboard just closes"),
    Action("run", "escape", "back", "", "Go back"),
    *(
        Action("views", str(number), f"view('{name}')", "", f"{name.capitalize()} view")
        for number, name in enumerate(VIEWS, 1)
    ),
    Action("views", "tab", "next_view(1)", "", "Next view"),
    Action("views", "shift+tab", "next_view(-1)", "", "Previous view"),
    Action("screen", "question_mark", "app.help", "help", "Help"),
    Action("screen", "t", "app.next_theme", "", "Switch the theme: dark, light, or the terminal's colours"),
    Action("app", "ctrl+p", "palette", "", "Command palette"),
    Action("app", "ctrl+l", "repaint", "", "Draw the screen again"),
    Action("app", "ctrl+c,ctrl+q", "leave", "", "Save and quit without asking (also ctrl+q)"),
    Action("list", "up,k", "move(-1)", "", "Up"),
    Action("list", "down,j", "move(1)", "", "Down"),
    Action("list", "pageup", "page(-1)", "", "A page up"),
    Action("list", "pagedown", "page(1)", "", "A page down"),
    Action("list", "home", "jump(-1)", "", "To the first"),
    Action("list", "end", "jump(1)", "", "To the last"),
    Action("chart", "g", "log_scale", "log scale", "Log scale on or off"),
    Action("chart", "m", "smooth", "smoothing", "More smoothing, then none"),
    Action("chart", "a", "axis", "x axis", "Steps, epochs or time on the x axis"),
    Action("charts", "enter", "enlarge", "enlarge", "Enlarge the chart, or go back to the grid"),
    Action("charts", "slash", "screen.filter", "filter", "Filter the charts by name"),
    Action("charts", "left", "across(-1)", "cursor", "The chart on the left; enlarged, move the cursor"),
    Action("charts", "right", "across(1)", "cursor", "The chart on the right; enlarged, move the cursor"),
    Action("charts", "plus,equals_sign", "zoom(0.5)", "zoom", "Zoom in, around the cursor"),
    Action("charts", "minus", "zoom(2)", "zoom", "Zoom out"),
    Action("charts", "left_square_bracket,shift+left", "pan(-0.25)", "pan", "Pan to the left"),
    Action("charts", "right_square_bracket,shift+right", "pan(0.25)", "pan", "Pan to the right"),
    Action("charts", "0", "whole", "all", "Show the whole run"),
    Action("compare", "left", "metric(-1)", "metric", "Compare by the previous metric"),
    Action("compare", "right", "metric(1)", "metric", "Compare by the next metric"),
    Action("model", "v", "next_picture", "pictures", "Next confusion matrix or image, then the layers"),
    Action("checkpoints", "space", "pin", "pin", "Pin against rotation, or unpin", "pin"),
    Action("checkpoints", "enter", "restore", "go back to it", "Rewind to it, or continue from it"),
    Action("config", "enter", "edit", "change", "Change this setting in the live run", "set"),
    Action("config", "slash", "screen.filter", "filter", "Filter the settings"),
    Action("log", "slash", "screen.filter", "search", "Search the whole log"),
    Action("start", "enter", "choose", "open", "Train the config, or look at the run"),
    Action("start", "c", "continue", "continue", "Continue training the run"),
    Action("start", "space", "mark", "compare", "Mark the run; enter then overlays the marked ones"),
    Action("start", "o", "app.open", "other file", "Open a config or a checkpoint by its path"),
    Action("start", "q", "app.leave", "quit", "Quit"),
)


def actions_in(*scopes: str) -> list[Action]:
    return [action for scope in scopes for action in ACTIONS if action.scope == scope]


def relabelled(actions: Iterable[Action], labels: dict[str, str]) -> list[Action]:
    """With other labels for some keys. An empty one takes the key out of the footer."""
    return [action._replace(label=labels.get(action.key, action.label)) for action in actions]
