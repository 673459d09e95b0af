"""The base of our screens: it draws once for each key, and shows what lies under a dialog as it is."""

from textual import getters
from textual.geometry import Region, Size
from textual.screen import Screen
from textual.strip import Strip

from tui_trainer.dashboard.terminal.app import TerminalApp


class TerminalScreen(Screen[None], inherit_bindings=False, inherit_css=False):
    app = getters.app(TerminalApp)

    def on_idle(self) -> None:
        """Textual would put each layout off until its next frame, of which there are 60 a second."""
        if self.app.holds_frames and self.is_current and self._is_out_of_date():
            self._on_timer_update()

    def _is_out_of_date(self) -> bool:
        return self._layout_required or self._repaint_required or bool(self._dirty_widgets)

    def _screen_resized(self, size: Size) -> None:
        """Textual would lay out a new dialog a second time, and the screen under it too."""
        if size != self._compositor.size:
            super()._screen_resized(size)

    def _compositor_refresh(self) -> None:
        if self.app.holds_frames:
            self._dirty_widgets.clear()  # the compositor has their regions, and keeps them
        else:
            super()._compositor_refresh()

    def lines_below(self, crop: Region) -> list[Strip]:
        """Textual would take the whole screen below through Rich, and send all its colours anew in RGB."""
        stack = self.app.screen_stack
        if self.styles.background.a or self not in stack[1:]:
            return []  # nothing shows through
        below = stack[stack.index(self) - 1]._compositor
        chops = below._render_chops(below.size.region, lambda _: True)
        return [Strip.join(row.values()).crop(crop.x, crop.right) for row in chops[crop.y : crop.bottom]]
