"""Training techniques, on the callback protocol that users get too."""

_CLASSES = {
    "averaging": ["EMA"],
    "noise": ["WeightNoise", "GradientNoise"],
    "probe": ["Probe"],
    "curriculum": ["Curriculum"],
    "periodic": ["Periodic"],
    "generate": ["Generate"],
    "noise_samples": ["NoiseSamples"],
    "saved": ["Saved"],
    "starting_weights": ["Initialise", "WarmStart"],
}

SHORT_NAMES = {name: f"{__name__}.{module}:{name}" for module, names in _CLASSES.items() for name in names}
