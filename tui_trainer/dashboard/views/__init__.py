"""The pages of a run. They load NumPy, so they are imported after the first frame."""
