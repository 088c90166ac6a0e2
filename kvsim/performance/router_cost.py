"""What routers spend, as `kvrelay bench router` measured it. docs/performance.md has the conditions."""

import math

_REQUEST_SECONDS, _PROMPT_TOKEN_SECONDS = 3e-3, 2.5e-6
# On HTTP, with the core fully used.
_OUTPUT_TOKEN_SECONDS = 1 / 60_000
_UTILIZATION = 0.6  # As the autoscalers aim for.


def reading_seconds(prompt_tokens: float) -> float:
    """To take in a request whose prompt is new text, and place it."""
    return _REQUEST_SECONDS + prompt_tokens * _PROMPT_TOKEN_SECONDS


def router_cores(rate: float, prompt_tokens: float, output_tokens: float) -> int:
    """For that many requests a second. Each core runs one API process."""
    busy = rate * (reading_seconds(prompt_tokens) + output_tokens * _OUTPUT_TOKEN_SECONDS)
    return math.ceil(busy / _UTILIZATION)
