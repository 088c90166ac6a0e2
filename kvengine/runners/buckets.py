"""The sizes of step that get a CUDA graph. A step is padded to the first that holds it."""

from typing import NamedTuple

from kvengine.cache.limits import Limits

# A longer step of a large model takes the GPU longer than launching its kernels one by one takes Python.
_MOST_TOKENS = 1024
_MOST_PROMPTS = 16  # Each empty tile costs a little.
_MOST_MIXED_SEQUENCES = 256  # So does each unused row of logits.


class Bucket(NamedTuple):
    tokens: int
    logit_rows: int
    prompts: int
    has_lora: bool = False  # A step with no adapter is spared their launches.


def buckets(limits: Limits) -> list[Bucket]:
    """First for steps that only decode, then for those with prompts."""
    sequences, mixed = limits.max_sequences, batch_sizes(min(limits.max_step_tokens, _MOST_TOKENS))
    rows, prompts = min(sequences, _MOST_MIXED_SEQUENCES), min(sequences, _MOST_PROMPTS)
    return [
        *(Bucket(size, size, 0) for size in batch_sizes(sequences)),
        *(Bucket(size, min(size, rows), prompts) for size in mixed if size >= 16),
    ]


def eager_sizes(limits: Limits) -> list[int]:
    """The sizes to tune kernels at, for the steps that are too large for a graph."""
    most = limits.max_step_tokens
    return [
        min(most, _MOST_TOKENS << doublings)
        for doublings in range(1, 1 + ((most - 1) // _MOST_TOKENS).bit_length())
    ]


def batch_sizes(most: int) -> list[int]:
    """Small batches are bound by the weights, so their padding is nearly free."""
    sizes = [1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, most, 64)]
    return [*(size for size in sizes if size < most), most]
