"""Groups of runs, such as the folds of a cross-validation."""
