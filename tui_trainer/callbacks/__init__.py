"""Training techniques, one to a file, on the callback protocol that users get too."""

_NAMES_BY_MODULE = {
    "averaging": "EMA",
    "weight_noise": "WeightNoise",
    "gradient_noise": "GradientNoise",
    "probe": "Probe",
    "curriculum": "Curriculum",
    "periodic": "Periodic",
    "saved": "Saved",
    "initialise": "Initialise",
    "warm_start": "WarmStart",
}

SHORT_NAMES: dict[str, str] = {
    name: f"{__name__}.{module}:{name}" for module, name in _NAMES_BY_MODULE.items()
}
