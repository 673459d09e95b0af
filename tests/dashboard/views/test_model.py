import zlib

from tui_trainer.dashboard.views.model import draw_image
from tui_trainer.run.events import Image


def test_a_picture_is_shrunk_by_averaging():
    stripes = bytes(200 * (x % 2) for _ in range(8) for x in range(8) for _ in range(3))
    image = Image(name="", file="", width=8, height=8, preview=zlib.compress(stripes))
    rows = draw_image(image, 4, 2, colour=True)
    assert [span.role for row in rows for span in row if span.text] == ["#646464 on #646464"] * 8
