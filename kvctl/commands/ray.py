"""`kvrelay ray`."""

import importlib.util
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from kvctl.commands.serve import OF_MEMBERS, take_flags
from kvctl.commands.spellings import ServingCommand, with_vllm_flags
from kvrelay.errors import StartupError
from kvrelay.figures import print_table

ray = typer.Typer(help="Run on a Ray cluster.", no_args_is_help=True, rich_markup_mode=None)

_Name = Annotated[str, typer.Option(help="Tells deployments on one cluster apart.")]
_Address = Annotated[
    str | None,
    typer.Option(help="The Ray head's HOST:PORT. Default: RAY_ADDRESS, or the Ray on this machine."),
]
_Wait = Annotated[bool, typer.Option(help="Return only when all members serve.")]
_Count = Annotated[int | None, typer.Option(metavar="N", help="How many to run.", show_default=False)]


def up(
    context: typer.Context,
    config: Path | None,
    *,
    name: _Name = "default",
    address: _Address = None,
    wait: _Wait = True,
    **flags: Any,
) -> None:
    """Start a deployment, or roll a running one over to new settings.

    If no Ray runs on this machine, it starts one. The config file's `ray` section says what each pool needs.
    """
    flags = with_vllm_flags(context, flags)
    _show(_api().up(config, name=name, address=address, wait=wait, progress=_narrator(), **flags))


take_flags(up, without=OF_MEMBERS | {"worker_host"})
ray.command(cls=ServingCommand)(up)


@ray.command()
def scale(
    prefill: _Count = None,
    decode: _Count = None,
    throughput: _Count = None,
    routers: _Count = None,
    name: _Name = "default",
    address: _Address = None,
    wait: _Wait = True,
) -> None:
    """Change the number of workers or routers, or its lower bound where they scale themselves."""
    counts = {"prefill": prefill, "decode": decode, "throughput": throughput, "routers": routers}
    _show(_api().scale(**counts, name=name, address=address, wait=wait, progress=_narrator()))


@ray.command()
def status(
    name: _Name = "default",
    address: _Address = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the pools and their members."""
    current = _api().status(name=name, address=address)
    print(json.dumps(current, indent=2)) if as_json else _show(current)


@ray.command()
def down(name: _Name = "default", address: _Address = None) -> None:
    """Let streams finish, then stop the deployment, and Ray too if `up` started it."""
    _api().down(name=name, address=address)


def _api() -> Any:
    if not importlib.util.find_spec("ray"):
        raise StartupError(
            "Ray is not installed; install kvrelay with its extra, as in: pip install '.[ray]'"
        )
    return importlib.import_module("kvctl.ray")


def _problems(current: dict[str, Any]) -> list[str]:
    pools = [
        f"a {kind} waits: {pool['problem']}" for kind, pool in current["pools"].items() if pool["problem"]
    ]
    return pools + [
        f"{member['name']}: {member['problem']}" for member in current["members"] if member["problem"]
    ]


def _narrator() -> Callable[[dict[str, Any]], None]:
    told: list[str] = []

    def narrate(current: dict[str, Any]) -> None:
        lines = [f"{member['name']} is {member['state']}" for member in current["members"]] + _problems(
            current
        )
        for line in lines:
            if line not in told:
                print(line, file=sys.stderr, flush=True)
        told[:] = lines

    return narrate


def _show(current: dict[str, Any]) -> None:
    print_table(
        ["Member", "State", "Node", "Address"],
        [
            (
                member["name"],
                member["state"] + " (old)" * member["outdated"],
                member["node"][:8],
                " ".join(member[key] for key in ("address", "http", "grpc") if key in member),
            )
            for member in current["members"]
        ],
    )
    for kind, pool in current["pools"].items():
        if pool["least"] < pool["most"]:
            bounds = f"{pool['least']} to {pool['most']}"
            print(f"{kind}: {pool['wanted']} wanted, of {bounds}; demand {pool['demand'] or 0:.1f}")
    for problem in _problems(current):
        print(problem)
