"""Events, commands and the run folder. Nothing here loads torch or runs a user's code."""
