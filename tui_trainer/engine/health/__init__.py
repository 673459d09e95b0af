"""The NaN guard, its diagnosis, and statistics of the layers."""
