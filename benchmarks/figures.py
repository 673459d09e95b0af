"""Prints results."""

import statistics
from collections.abc import Sequence


def report(label: str, values: Sequence[float] | float, unit: str = "", digits: int = 2) -> None:
    values = values if isinstance(values, Sequence) else [values]
    line = f"  {label:<52}{statistics.median(values):>8.{digits}f} {unit:<5}"
    if len(values) > 1:
        low, _, high = statistics.quantiles(values, n=4, method="inclusive")
        line += f"[{low:.{digits}f}, {high:.{digits}f}]"
    print(line.rstrip(), flush=True)


def percentile_95(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]
