"""From data sets to batches, at a position that a checkpoint can save."""
