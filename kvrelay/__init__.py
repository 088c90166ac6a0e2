"""The client for a kvrelay cluster. Importing it loads no torch."""

from kvrelay.client import AsyncClient, Client
from kvrelay.errors import (
    AuthenticationError,
    DeadlineExceededError,
    InvalidRequestError,
    KvrelayError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)
from kvrelay.types import (
    Chat,
    Completion,
    Message,
    ModelInfo,
    Prompt,
    SamplingParams,
    Timings,
    TokenLogprob,
    ToolCall,
    Usage,
)

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Chat",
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
    "Timings",
    "TokenLogprob",
    "ToolCall",
    "UnavailableError",
    "UnknownModelError",
    "Usage",
]
