"""A run of a script's own loop. `watching/` is the other end, inside the script."""
