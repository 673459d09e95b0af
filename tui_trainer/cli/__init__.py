"""The `tui-trainer` command."""
