"""Groups of runs: the folds of a cross-validation, and the trials of a sweep."""
