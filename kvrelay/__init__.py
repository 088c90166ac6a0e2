"""The client for a kvrelay cluster, and `LLM`, which starts one. Those are what this module exports.

The package also holds what every process shares, such as `settings`, `blocks`, `network` and `registry`.
It imports no other package of the project, and no torch.
"""

from kvrelay.async_client import AsyncClient
from kvrelay.client import Client
from kvrelay.errors import (
    AbortedError,
    AuthenticationError,
    DeadlineExceededError,
    ForbiddenError,
    InvalidRequestError,
    KvrelayError,
    OverloadedError,
    StartupError,
    UnavailableError,
    UnknownModelError,
)
from kvrelay.offline.llm import LLM, LoRARequest
from kvrelay.offline.outputs import CompletionOutput, Logprob, RequestOutput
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
    "LLM",
    "AbortedError",
    "AsyncClient",
    "AuthenticationError",
    "Chat",
    "Client",
    "Completion",
    "CompletionOutput",
    "DeadlineExceededError",
    "ForbiddenError",
    "InvalidRequestError",
    "KvrelayError",
    "LoRARequest",
    "Logprob",
    "Message",
    "ModelInfo",
    "OverloadedError",
    "Prompt",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "Timings",
    "TokenLogprob",
    "ToolCall",
    "UnavailableError",
    "UnknownModelError",
    "Usage",
]
