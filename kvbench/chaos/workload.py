"""Seeded requests of every sort, and what comes back for them."""

import random
import string
from collections import defaultdict
from dataclasses import dataclass, field, fields
from typing import Any

from kvrelay import AsyncClient, SamplingParams
from kvrelay.types import Completion, TokenLogprob

_TIMEOUT_SECONDS = 120
_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 20, "maxLength": 60},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 5, "maxItems": 20},
    },
    "required": ["name", "flags"],
    "additionalProperties": False,
}
SORTS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0, "ignore_eos": True},
    "sampled": {"temperature": 0.9, "top_k": 50, "top_p": 0.95},
    "penalised": {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    "regex": {"regex": "([a-zé漢]{2,8} ){10,30}[0-9]{3}"},
    "schema": {"json_schema": _SCHEMA},
    "choices": {"n": 3, "min_tokens": 24},
    # Few letters, so that parts of the stop strings come often and the whole ones now and then.
    "stop": {"regex": "[a-d]{400}", "stop": ["abca", "ddcb"]},
    "logprobs": {"logprobs": 3, "ignore_eos": True},
}


@dataclass(frozen=True)
class Request:
    sort: str
    prompt: str
    params: SamplingParams
    is_streamed: bool


@dataclass
class Output:
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reasons: list[str] = field(default_factory=list)  # A list, so that a second ending shows.

    def add(self, part: Completion) -> None:
        self.token_ids += part.token_ids
        self.text += part.text
        self.logprobs += part.logprobs
        self.finish_reasons += [part.finish_reason] if part.finish_reason else []


Outputs = dict[int, Output]  # By choice.


def seeded_requests(count: int, seed: int) -> list[Request]:
    draw = random.Random(f"requests {seed}")

    def words(most: int) -> str:
        return "".join(draw.choices(string.ascii_lowercase + "    é", k=draw.randint(1, most)))

    openings, requests = ["", words(100), words(200)], []  # Shared ones reach the prefix cache.
    for sort in draw.choices(list(SORTS), k=count):
        params = SamplingParams(max_tokens=draw.randint(24, 300), seed=draw.getrandbits(31), **SORTS[sort])
        requests.append(Request(sort, draw.choice(openings) + words(200), params, draw.random() < 0.7))
    return requests


async def ask(client: AsyncClient, request: Request, request_id: str, cache_salt: str) -> Outputs:
    outputs: Outputs = defaultdict(Output)
    options: Any = {"timeout": _TIMEOUT_SECONDS, "request_id": request_id, "cache_salt": cache_salt}
    if request.is_streamed:
        async for part in client.stream(request.prompt, request.params, **options):
            outputs[part.index].add(part)
    else:
        for whole in await client.generate_many([request.prompt], request.params, **options):
            outputs[whole.index].add(whole)
    return dict(outputs)


def difference(expected: Outputs, got: Outputs) -> str | None:
    if expected.keys() != got.keys():
        return f"has the choices {sorted(got)}, not {sorted(expected)}"
    for choice in expected:
        for name in (one.name for one in fields(Output)):
            old, new = getattr(expected[choice], name), getattr(got[choice], name)
            if old != new:
                at = next(i for i in range(len(old) + 1) if old[i : i + 1] != new[i : i + 1])
                return f"choice {choice} has {name}[{at}:] = {new[at : at + 3]!r}, not {old[at : at + 3]!r}"
    return None
