"""Data sets, small models, metrics, losses, samplers and a schedule, which configs reach by short name."""

_NAMES_BY_MODULE = {
    "data.digits": {"Digits": "Digits"},
    "data.mnist": {"MNIST": "MNIST", "FashionMNIST": "FashionMNIST"},
    "models": {"MLP": "MLP", "ConvNet": "ConvNet"},
    "metrics.accuracy": {
        "accuracy": "Accuracy",
        "top_k": "TopK",
        "pixel_accuracy": "PixelAccuracy",
        "binary_accuracy": "BinaryAccuracy",
    },
    "metrics.pooled": {
        "precision": "Precision",
        "recall": "Recall",
        "f1": "F1",
        "confusion_matrix": "ConfusionMatrix",
    },
    "metrics.regression": {"mse": "MSE", "mae": "MAE", "psnr": "PSNR"},
    "metrics.of_loss": {"perplexity": "Perplexity", "loss_stats": "LossStats"},
    "losses.weighted": {"WeightedLoss": "WeightedLoss"},
    "losses.ramp": {"Ramp": "Ramp"},
    "losses.auxiliary": {"AuxiliaryLoss": "AuxiliaryLoss"},
    "losses.sequence": {"SequenceLoss": "SequenceLoss"},
    "losses.distillation": {"Distillation": "Distillation"},
    "samplers.balanced": {"Balanced": "Balanced"},
    "samplers.weighted": {"Weighted": "Weighted"},
    "samplers.subset": {"SubsetSampler": "SubsetSampler"},
    "samplers.with_replacement": {"WithReplacement": "WithReplacement"},
    "rate_table": {"RateTable": "RateTable"},
}

SHORT_NAMES: dict[str, str] = {
    name: f"{__name__}.{module}:{attribute}"
    for module, names in _NAMES_BY_MODULE.items()
    for name, attribute in names.items()
}
