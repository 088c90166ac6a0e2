"""Mistral: every layer may have a sliding window."""

from typing import Any

from kvengine.models.architectures import Traits, one_window

CLASS_NAME = "MistralForCausalLM"


def traits(config: Any) -> Traits:
    return Traits(windows=one_window(config))
