"""The router that `kvrelay serve` starts, logs and all, against stand-in workers."""

import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil

from kvbench.live.stand_in import STEP_SECONDS
from kvrelay.errors import StartupError
from kvrelay.settings import Settings
from kvrelay.vocabulary import read_model_json

_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


async def start_router(
    settings: Settings, folder: Path, stack: AsyncExitStack, step_seconds: float = STEP_SECONDS
) -> tuple[psutil.Process, dict[str, str]]:
    """With one stand-in of each role."""
    config = read_model_json(folder / "config.json")
    arguments = ["kvbench.live.stand_in", config.get("text_config", config)["vocab_size"], step_seconds]
    _, addresses = await _start([*map(str, arguments)], "", _CORES[1:], stack)
    return await start_router_process(settings, folder, json.loads(addresses), stack)


async def start_router_process(
    settings: Settings, folder: Path, workers: list[str], stack: AsyncExitStack
) -> tuple[psutil.Process, dict[str, str]]:
    """It has one core, and this process keeps off that."""
    for thread in psutil.Process().threads() if len(_CORES) > 1 else ():
        os.sched_setaffinity(thread.id, _CORES[1:])
    launch = json.dumps({"settings": settings.model_dump(mode="json"), "folder": str(folder)})
    told = f"{launch}\n{json.dumps([workers, {}])}\n"
    pid, answer = await _start(["kvctl.child", "router"], told, _CORES[:1], stack)
    if "error" in (urls := json.loads(answer)):
        raise StartupError(urls["error"])
    return psutil.Process(pid), urls


def cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


async def _start(
    arguments: list[str], told: str, cores: list[int], stack: AsyncExitStack
) -> tuple[int, bytes]:
    command = [sys.executable, "-P", "-m", *arguments]
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
    stack.push_async_callback(process.wait)
    assert process.stdin
    assert process.stdout
    stack.callback(process.stdin.close)
    if len(_CORES) > 1:
        os.sched_setaffinity(process.pid, cores)
    process.stdin.write(told.encode())
    return process.pid, await process.stdout.readline()
