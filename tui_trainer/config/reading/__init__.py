"""From files and overrides to one tree of values, each of which knows its file and line."""
