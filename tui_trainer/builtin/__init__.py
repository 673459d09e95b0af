"""Data sets, small models, metrics, losses, samplers and schedules, which configs reach by short name."""

_CLASSES = {
    "data.digits": ["Digits"],
    "data.mnist": ["MNIST", "FashionMNIST"],
    "models": ["MLP", "ConvNet"],
    "losses": ["WeightedLoss", "AuxiliaryLoss", "SequenceLoss"],
    "distillation": ["Distillation"],
    "samplers": ["Balanced", "Weighted", "SubsetSampler", "WithReplacement"],
    "schedules": ["Ramp", "RateTable"],
}
_METRICS = {
    "accuracy": "class_metrics:Accuracy",
    "top_k": "class_metrics:TopK",
    "pixel_accuracy": "class_metrics:PixelAccuracy",
    "binary_accuracy": "class_metrics:BinaryAccuracy",
    "precision": "class_metrics:Precision",
    "recall": "class_metrics:Recall",
    "f1": "class_metrics:F1",
    "confusion_matrix": "class_metrics:ConfusionMatrix",
    "mse": "metrics:MSE",
    "mae": "metrics:MAE",
    "psnr": "metrics:PSNR",
    "perplexity": "metrics:Perplexity",
    "loss_stats": "metrics:LossStats",
}

SHORT_NAMES = {name: f"{__name__}.{module}:{name}" for module, names in _CLASSES.items() for name in names}
SHORT_NAMES |= {name: f"{__name__}.{place}" for name, place in _METRICS.items()}
