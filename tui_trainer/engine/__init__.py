"""Training. Read `loop.py`, `step.py` and `build.py` first."""
