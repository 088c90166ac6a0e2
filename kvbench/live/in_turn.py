"""`python -m kvbench.live.in_turn MODEL`: clusters with different flags take turns on the same workloads."""

import argparse
import asyncio
import shlex
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

from kvbench.live.serving import serving
from kvbench.load.benchmark import Benchmark
from kvbench.load.grpc_server import GrpcServer
from kvbench.load.outcome import Targets
from kvbench.load.plan import WORKLOADS, Options, Plan
from kvbench.load.report import summary_of
from kvrelay.errors import KvrelayError
from kvrelay.figures import print_table

_BUILT_IN = [name for name in WORKLOADS if name != "fixed"]
_FIGURES = ["Output tokens/s", "Slowest first token, s", "p99 gap, ms", "Prompt tokens cached, %"]


async def measure(address: str, options: Options, adapters: Sequence[str] = ()) -> tuple[float, ...]:
    benchmark = Benchmark(Plan(options), Targets())
    await benchmark.measure(GrpcServer(address, adapters=adapters))
    if (result := summary_of(benchmark.runs[0]))["failed"]:
        raise KvrelayError(f"requests failed: {result['errors']}")
    return (
        result["output_tokens_per_second"],
        result["first_token_ms"]["max"] / 1e3,
        result["gap_ms"]["p99"],
        100 * result["cached_tokens"] / result["prompt_tokens"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", action="append", help="of one cluster; by default none, and colocated")
    parser.add_argument("--workload", action="append", choices=_BUILT_IN, help="by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--length-scale", type=float, default=1)
    parser.add_argument("--period", type=float, help="of shifting")
    asked = parser.parse_args()
    results = defaultdict[tuple[str, str], list[tuple[float, ...]]](list)
    with ExitStack() as stack:
        clusters = [
            (flags, stack.enter_context(serving(asked.model, *shlex.split(flags))).address)
            for flags in asked.flags or ["", "--placement colocated"]
        ]
        for name in asked.workload or _BUILT_IN:
            period = asked.period if name == "shifting" else None
            for turn in range(asked.rounds):
                for flags, address in clusters[:: -1 if turn % 2 else 1]:  # Drift then favours none.
                    options = Options(name, period=period, length_scale=asked.length_scale)
                    figures = asyncio.run(measure(address, options))
                    results[name, flags].append(figures)
                    print(name, repr(flags), *(f"{one:.4g}" for one in figures), flush=True)
    rows = [
        [name, flags or "none", *(f"{statistics.median(one):.4g}" for one in zip(*rounds, strict=True))]
        for (name, flags), rounds in results.items()
    ]
    print_table(["Workload", "Flags", *_FIGURES], rows)


if __name__ == "__main__":
    main()
