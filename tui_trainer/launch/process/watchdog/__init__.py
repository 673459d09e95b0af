"""Notices that a run is stuck or dead, also while native code has the GIL and none of our threads runs.

`Watchdog` (`handle.py`) starts a small process beside each rank, and sends it a pulse twice a second. That
process (`process.py`) says where its rank is when asked, and on rank 0 it judges the progress (`judge.py`).
"""
