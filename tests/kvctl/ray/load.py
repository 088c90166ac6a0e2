"""Seeded streams that run while a test disturbs the cluster."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from kvrelay import Client, SamplingParams
from tests.support.processes import wait_until

TINY = os.environ["TINY"]  # Only test_on_ray.py sets it, so nothing here starts Ray outside its namespace.
STREAMS = [(f"Request {seed}. " * (1 + seed), length, seed) for seed, length in enumerate([300, 20, 200, 70])]
PROMPTS = [(f"Prompt {seed}. " * 180, 1, seed) for seed in range(4)]


def tokens(client, prompt, length, seed, salt=""):
    params = SamplingParams(max_tokens=length, seed=seed, ignore_eos=True)
    return [token for part in client.stream(prompt, params, cache_salt=salt) for token in part.token_ids]


@contextmanager
def under_load(address, expected, lanes=3, **options):
    """No request may fail, or differ from `expected`, which has each one's tokens."""
    stopping, begun = threading.Event(), set()

    def keep_asking(lane):
        requests = list(expected)
        for turn in itertools.takewhile(lambda _: not stopping.is_set(), itertools.count(lane)):
            request = requests[turn % len(requests)]
            assert tokens(client, *request, salt=f"{lane}/{turn}") == expected[request]
            begun.add(lane)

    with Client(address, **options) as client, ThreadPoolExecutor(lanes) as threads:
        asking = [threads.submit(keep_asking, lane) for lane in range(lanes)]
        try:
            wait_until(lambda: begun or any(one.done() for one in asking), 60)
            yield client
        finally:
            stopping.set()
            for one in asking:
                one.result()
