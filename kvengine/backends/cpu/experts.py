"""A mixture of experts. A *pair* is a token and one of its experts; pairs are sorted by expert.

A token's result is the same bits in any batch: its products are, and it adds them best expert first.
"""

from typing import Any

import numpy as np

from kvengine.backends.cpu.jit import share


def route(
    scores: Any, renormalise: bool, weights: Any, places: Any, tokens: Any, starts: Any, part: int, _: int
) -> None:
    """Fills `weights` and `places`, `[token, choice]`, each pair's token and each expert's first pair."""
    if part:  # The counts need all the rows.
        return
    rows, chosen = weights.shape
    total = scores.shape[1]
    for expert in range(total + 1):
        starts[expert] = 0
    odds = np.empty(total, np.float64)
    for row in range(rows):
        peak, everyone, taken = scores[row, 0], 0.0, 0.0
        for expert in range(total):
            peak = max(peak, scores[row, expert])
        for expert in range(total):
            odds[expert] = np.exp(np.float64(scores[row, expert] - peak))
            everyone += odds[expert]
        for choice in range(chosen):
            best = 0
            for expert in range(total):
                if odds[expert] > odds[best]:
                    best = expert
            weights[row, choice], places[row, choice] = odds[best], best
            taken += odds[best]
            odds[best] = -1
            starts[best] += 1
        for choice in range(chosen):
            weights[row, choice] /= taken if renormalise else everyone
    for expert in range(total):
        starts[expert + 1] += starts[expert]
    for row in range(rows):  # Each expert's end is counted down to its start.
        for choice in range(chosen):
            starts[places[row, choice]] -= 1
            places[row, choice] = starts[places[row, choice]]
            tokens[places[row, choice]] = row


def combine(results: Any, weights: Any, places: Any, out: Any, part: int, parts: int) -> None:
    for row in range(*share(len(out), part, parts)):
        total = out[row]
        for i in range(len(total)):
            total[i] = 0
        for choice in range(weights.shape[1]):
            result, weight = results[places[row, choice]], weights[row, choice]
            for i in range(len(total)):
                total[i] += weight * result[i]
