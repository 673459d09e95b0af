"""Dates as people write them, each with its ISO form. Any pairs of texts would do."""

import datetime
import random

STYLES = ("%B %d, %Y", "%d %B %Y", "%A, %d %b %Y", "%b %d %Y", "%d.%m.%Y")


def dates(tokenizer, count: int, seed: int) -> list[dict[str, list[int]]]:
    draws = random.Random(seed)
    days = [datetime.date(1950, 1, 1) + datetime.timedelta(draws.randrange(36_500)) for _ in range(count)]
    return [
        tokenizer(f"ISO date: {day.strftime(draws.choice(STYLES))}", text_target=day.isoformat())
        for day in days
    ]
