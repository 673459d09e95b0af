"""The terminal dashboard. It reads a run through its folder, and never loads torch."""
