"""`python -m kvbench.live.rollouts MODEL`: a large job through `LLM`, beside `bench serve` on its cluster."""

import argparse
import asyncio
import random
import time

import psutil

from kvbench.load.benchmark import Benchmark
from kvbench.load.grpc_server import GrpcServer
from kvbench.load.outcome import Targets
from kvbench.load.plan import Options, Plan
from kvbench.load.report import summary_of
from kvrelay import LLM, SamplingParams
from kvrelay.figures import print_table

_PROMPT_TOKENS, _REPLY_TOKENS, _STREAMS = 8, 16, 256


def _through_llm(llm: LLM, prompts: int, n: int, kept: list[object]) -> tuple[float, float]:
    """Tokens a second, and the MiB that this process has gained with the results."""
    rng, process = random.Random(prompts), psutil.Process()
    every = [rng.choices(range(256), k=_PROMPT_TOKENS) for _ in range(prompts)]
    before, started = process.memory_info().rss, time.perf_counter()
    params = SamplingParams(n=n, max_tokens=_REPLY_TOKENS, temperature=0, ignore_eos=True)
    results = llm.generate(every, params, use_tqdm=False)
    kept.append(results)  # Or the next job would reuse their memory.
    tokens = sum(len(one.token_ids) for result in results for one in result.outputs)
    return tokens / (time.perf_counter() - started), (process.memory_info().rss - before) / (1 << 20)


async def _through_bench(llm: LLM, requests: int) -> float:
    options = Options(
        "fixed",
        input_tokens=_PROMPT_TOKENS,
        output_tokens=_REPLY_TOKENS,
        concurrency=_STREAMS,
        requests=requests,
    )
    await (benchmark := Benchmark(Plan(options), Targets())).measure(GrpcServer(llm.address, llm.api_key))
    return float(summary_of(benchmark.runs[0])["output_tokens_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, default=20_000)
    parser.add_argument("-n", type=int, default=8)
    asked, rows, kept = parser.parse_args(), [], list[object]()
    with LLM(asked.model) as llm:
        # `bench serve` asks for one completion of each prompt, so only the first job is the same work.
        for prompts, n in ((asked.prompts // 8, 1), (asked.prompts // 8, asked.n), (asked.prompts, asked.n)):
            served = asyncio.run(_through_bench(llm, asked.prompts // 8))
            rate, mib = _through_llm(llm, prompts, n, kept)
            rows.append(
                [f"{prompts} x {n}", f"{rate:.0f}", f"{served:.0f}", f"{rate / served:.2f}", f"{mib:.0f}"]
            )
    print_table(["Prompts", "LLM, tokens/s", "bench serve", "Ratio", "MiB gained"], rows)


if __name__ == "__main__":
    main()
