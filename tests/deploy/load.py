"""The rehearsal's clients, run in a Pod until SIGTERM. Each reply is a line of JSON. Argument: SERVICE."""

import asyncio
import hashlib
import itertools
import json
import os
import signal
import ssl
import struct
import sys
import time

import httpx

from kvrelay import AsyncClient, SamplingParams

# The long ones outlast a router's preStop sleep.
REQUESTS = [
    (f"Request {seed}. " * (1 + seed * 2), {"seed": seed, "max_tokens": length, "temperature": 1})
    for seed, length in enumerate([30, 250, 60, 10, 120, 40, 250])
]
LANES = ["grpc", "http"] * 3
# Log-probabilities show a change in KV that is too small to change a token.
_OPTIONS = {"ignore_eos": True, "logprobs": 0}
_AUTHORITY = "/tls/ca.crt"


async def over_grpc(client, prompt, params):
    async for part in client.stream(prompt, SamplingParams(**params, **_OPTIONS)):
        yield part.token_ids, [entry.logprob for entry in part.logprobs]


async def over_http(http, prompt, params):
    body = {"prompt": prompt, "stream": True, "return_token_ids": True} | params | _OPTIONS
    async with http.stream("POST", "/v1/completions", json=body) as response:
        assert response.is_success, await response.aread()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                assert "choices" in event, event
                [choice] = event["choices"]
                yield choice["token_ids"], choice["logprobs"]["token_logprobs"]


async def digest(parts):
    state = hashlib.sha256()
    async for token_ids, logprobs in parts:
        for pair in zip(token_ids, logprobs, strict=True):
            state.update(struct.pack("if", *pair))
    return state.hexdigest()


async def main(service):
    stopping, key = asyncio.Event(), os.environ["API_KEY"]
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    grpc = AsyncClient(f"{service}-headless:50051", api_key=key, tls=_AUTHORITY, retry_seconds=60)
    # It never retries. Like an Ingress, it sends no request down an old connection to a router that has left.
    http = httpx.AsyncClient(
        base_url=f"https://{service}:8000",
        headers={"authorization": f"Bearer {key}"},
        verify=ssl.create_default_context(cafile=_AUTHORITY),
        limits=httpx.Limits(max_keepalive_connections=0),
        timeout=120,
    )

    async def keep_asking(lane, api):
        ask, client = (over_grpc, grpc) if api == "grpc" else (over_http, http)
        for turn in itertools.takewhile(lambda _: not stopping.is_set(), itertools.count(lane)):
            reply = {"api": api, "request": turn % len(REQUESTS), "began": time.time()}
            try:
                reply["digest"] = await digest(ask(client, *REQUESTS[reply["request"]]))
            except Exception as error:
                reply["error"] = repr(error)
                await asyncio.sleep(0.1)
            print(json.dumps(reply | {"ended": time.time()}), flush=True)

    await asyncio.gather(*itertools.starmap(keep_asking, enumerate(LANES)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
