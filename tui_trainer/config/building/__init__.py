"""From a checked config to the objects that it names."""
