"""Works out which run a command means."""
