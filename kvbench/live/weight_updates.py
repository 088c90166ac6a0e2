"""`python -m kvbench.live.weight_updates FOLDER`: updates of a `strict` cluster under load, and a kill.

It checks every reply against a fresh server with the weights that the reply names, and times the pauses.
"""

import argparse
import itertools
import os
import shutil
import signal
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from kvbench.chaos.cluster import holds_within
from kvbench.live.serving import serving
from kvengine.backends.cpu.backend import CpuBackend
from kvengine.distributed.group import Group
from kvengine.models.decoder import Decoder
from kvengine.models.loader.weights import Destination, open_weights
from kvrelay import Client, SamplingParams
from kvrelay.errors import KvrelayError
from kvrelay.figures import print_table
from kvrelay.settings import Settings

_CHECKPOINTS, _CLIENTS, _PROMPTS = 3, 4, 8
# A fixed pool, so that a growing cache does not pass for a leak.
_FLAGS = "--device", "cpu", "--num-kv-blocks", "64"


class Reply(NamedTuple):
    prompt: int
    fingerprint: str
    token_ids: list[int]
    sent_at: float
    queue_seconds: float


def _write_checkpoint(model: Path, folder: Path, seed: int) -> Path:
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    torch.manual_seed(seed)
    for path in model.glob("*.safetensors"):
        tensors = {name: one * (1 + 0.1 * torch.randn_like(one)) for name, one in load_file(path).items()}
        save_file(tensors, folder / path.name)
    return folder


def _read_and_pack_seconds(folder: Path) -> float:
    settings, started = Settings.model_construct(model=str(folder)), time.perf_counter()
    weights = open_weights(settings, folder, Destination())
    Decoder(weights.spec, weights, CpuBackend(), Group())
    return time.perf_counter() - started


def _ask(client: Client, prompt: int, tokens: int) -> Reply:
    sent_at, params = time.monotonic(), SamplingParams(max_tokens=tokens, seed=prompt, ignore_eos=True)
    reply = client.generate([*range(prompt, prompt + 20)], params)
    assert reply.timings
    return Reply(prompt, reply.system_fingerprint, reply.token_ids, sent_at, reply.timings.queue_ms / 1e3)


def run(model: Path, root: Path, updates: int, tokens: int) -> dict[str, float]:
    folders = [_write_checkpoint(model, root / str(seed), seed) for seed in range(_CHECKPOINTS)]
    expected, replies = dict[tuple[int, str], list[int]](), list[Reply]()
    starts, memory, ends = [], [], threading.Event()
    for folder in (model, *folders):
        with serving(folder, *_FLAGS, "--prefill-workers", "0") as fresh, Client(fresh.address) as client:
            expected |= {
                one[:2]: one.token_ids for one in (_ask(client, prompt, tokens) for prompt in range(_PROMPTS))
            }
    floor = statistics.median(map(_read_and_pack_seconds, folders))
    flags = *_FLAGS, "--placement", "strict", "--weight-update-root", str(root)
    with (
        serving(model, *flags) as served,
        Client(served.address) as client,
        ThreadPoolExecutor(_CLIENTS + 1) as threads,
    ):

        def keep_asking(first: int) -> None:
            for turn in itertools.takewhile(lambda _: not ends.is_set(), itertools.count(first)):
                replies.append(_ask(client, turn % _PROMPTS, tokens))

        load = [threads.submit(keep_asking, first) for first in range(_CLIENTS)]
        try:
            for number in range(updates):
                starts.append(time.monotonic())
                update = threads.submit(client.update_weights_from_disk, folders[number % _CHECKPOINTS])
                if number == updates // 2:
                    # Requests queue once the update has been published.
                    holds_within(60, lambda: client.status()["queued"] or update.done(), 0.001)  # noqa: B023
                    if workers := client.status()["workers"]:
                        os.kill(workers[-1]["pid"], signal.SIGKILL)
                weights_id = update.result()
                if not _ask(client, 0, tokens).fingerprint.startswith(weights_id):
                    raise KvrelayError("a request after an update had other weights")
                holds_within(
                    120,
                    lambda: (
                        [one["kv_id"] for one in client.status()["workers"]]
                        == [client.status()["workers"][0]["kv_id"]] * 2
                    ),
                )
                goal = len(replies) + 2 * _CLIENTS
                holds_within(120, lambda: len(replies) >= goal, 0.01)  # noqa: B023
                memory.append(served.mib)
        finally:
            ends.set()
        for one in load:
            one.result()
        failovers = client.status()["failovers"]
    pauses = [
        max(one.queue_seconds for one in replies if start <= one.sent_at < end)
        for start, end in itertools.pairwise([*starts, time.monotonic()])
    ]
    return {
        "replies": len(replies),
        "unlike a fresh server's": sum(expected.get(one[:2]) != one.token_ids for one in replies),
        "weights seen": len({one.fingerprint for one in replies}),
        "failovers": failovers,
        "read and pack, s": floor,
        "median pause, s": statistics.median(pauses),
        "longest pause, s": max(pauses),
        "MiB after the first": memory[0],
        "MiB after the last": memory[-1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=16, help="in each reply")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        figures = run(asked.model, Path(root), asked.updates, asked.tokens)
    print_table(["Figure", "Value"], [[name, f"{value:.4g}"] for name, value in figures.items()])


if __name__ == "__main__":
    main()
