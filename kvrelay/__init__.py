"""The client for a kvrelay cluster. Importing it loads no torch."""

from kvrelay.client import AsyncClient, Client
from kvrelay.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    KvrelayError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)
from kvrelay.types import Completion, Message, ModelInfo, Prompt, SamplingParams, Usage

__all__ = [
    "AsyncClient",
    "Client",
    "Completion",
    "DeadlineExceededError",
    "InvalidRequestError",
    "KvrelayError",
    "Message",
    "ModelInfo",
    "OverloadedError",
    "Prompt",
    "SamplingParams",
    "UnavailableError",
    "UnknownModelError",
    "Usage",
]
