"""What runs inside a watched script. `launch/watched/` is the other end.

The script's Python may be older than ours and lack all our dependencies. So this package is written for 3.9,
needs only torch, imports that only after the script has, and is loaded under another name.
"""
