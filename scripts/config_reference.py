"""Writes docs/config-reference.md from the schema."""

from pathlib import Path

from tui_trainer.config import reference_markdown

if __name__ == "__main__":
    page = Path(__file__).parent.parent / "docs" / "config-reference.md"
    page.write_text(reference_markdown(), encoding="utf-8")
