"""The client for a kvrelay cluster. Importing it loads no torch."""

from kvrelay.client import AsyncClient, Client
from kvrelay.errors import (
    AbortedError,
    AuthenticationError,
    DeadlineExceededError,
    ForbiddenError,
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
    "AbortedError",
    "AsyncClient",
    "AuthenticationError",
    "Chat",
    "Client",
    "Completion",
    "DeadlineExceededError",
    "ForbiddenError",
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
