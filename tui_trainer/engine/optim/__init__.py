"""Parameter groups, the optimizer, its schedule and rate, and the gradients."""
