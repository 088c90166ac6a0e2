"""A mixture of experts. A *pair* is a token and one of its experts; pairs are sorted by expert.

A token's result is the same bits in any batch: its products are, and it adds them best expert first.
"""

from typing import Any

import numpy as np


def route(scores: Any, renormalise: bool, weights: Any, places: Any, tokens: Any, starts: Any) -> None:
    """Fills `weights` and `places`, `[token, choice]`, each pair's token and each expert's first pair."""
    rows, chosen = weights.shape
    total = scores.shape[1]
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


def combine(results: Any, weights: Any, places: Any, out: Any) -> None:
    for row in range(len(out)):
        total = out[row]
        for choice in range(weights.shape[1]):
            result, weight = results[places[row, choice]], weights[row, choice]
            for i in range(len(total)):
                total[i] += weight * result[i]
