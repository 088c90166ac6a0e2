"""`python -m kvbench.agent_turns MODEL`: the router's time for a turn of an agent with a long history.

Stand-in workers answer at once, so all that is timed is the router's. Only the model's tokenizer is used.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import httpx
import uvloop
from huggingface_hub import snapshot_download

from kvbench.live.router_process import start_router
from kvrelay.config import load_settings
from kvrelay.figures import print_table

_Messages = list[dict[str, str]]
_TURNS, _WORDS_PER_MESSAGE = 20, 60
_BODIES: dict[str, Callable[[str, _Messages], dict[str, Any]]] = {
    "/v1/chat/completions": lambda system, rest: {
        "messages": [{"role": "system", "content": system}, *rest],
        "max_tokens": 1,
    },
    "/v1/responses": lambda system, rest: {"instructions": system, "input": rest, "max_output_tokens": 1},
    "/v1/messages": lambda system, rest: {"system": system, "messages": rest, "max_tokens": 1},
}


async def measure(model: str, folder: Path, words: list[str], prefix_tokens: int) -> list[list[str]]:
    rng = random.Random(0)

    def text(count: int) -> str:
        return " ".join(rng.choices(words, k=count))

    async def ask(path: str, system: str, messages: _Messages) -> tuple[float, int]:
        content = json.dumps(_BODIES[path](system, messages) | {"model": model})
        started = time.perf_counter()
        usage = (await http.post(path, content=content)).raise_for_status().json()["usage"]
        return 1e3 * (time.perf_counter() - started), usage.get("prompt_tokens") or usage["input_tokens"]

    async with AsyncExitStack() as stack:
        _, urls = await start_router(
            load_settings({"model": model, "port": 0, "grpc_port": 0}), folder, stack, 0
        )
        http = await stack.enter_async_context(httpx.AsyncClient(base_url=urls["http"], trust_env=False))
        rows = []
        for path in _BODIES:
            _, sample = await ask(path, text(1000), [{"role": "user", "content": "Hi"}])
            system, history, turns = text(1000 * prefix_tokens // sample), _Messages(), []
            for _ in range(1 + _TURNS):
                history += [{"role": "user", "content": text(_WORDS_PER_MESSAGE)}]
                new_alone, _ = await ask(
                    path, "Hi", [{"role": "user", "content": text(2 * _WORDS_PER_MESSAGE)}]
                )
                whole, tokens = await ask(path, system, history)
                turns.append((whole, whole - new_alone))
                history += [{"role": "assistant", "content": text(_WORDS_PER_MESSAGE)}]
            (first, _), *later = turns
            times = [first, *map(statistics.median, zip(*later, strict=True))]
            rows.append([path, f"{tokens:,}", *(f"{one:.1f}" for one in times)])
        return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prefix-tokens", type=int, default=20_000)
    options = parser.parse_args()
    name, words = options.model, Path(__file__).read_text().split()  # Code, as in an agent's history.
    folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "*.jinja"])
    headings = ["API", "Last prompt, tokens", "First turn, ms", "Later turns, median", "Beyond the new text"]
    print_table(headings, uvloop.run(measure(name, Path(folder), words, options.prefix_tokens)))
