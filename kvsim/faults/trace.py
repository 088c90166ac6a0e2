"""Describes a run, one line for each event."""

from collections.abc import Callable

from google.protobuf.message import Message
from google.protobuf.text_format import MessageToString

from kvengine.plan import Plan
from kvrelay.v1 import worker_pb2 as pb
from kvsim.cluster.clients import Clients
from kvsim.cluster.network import End, Node
from kvsim.cluster.router import Router
from kvsim.cluster.worker import Worker
from kvsim.cluster.world import World
from kvsim.faults.injection import Faults
from kvtransfer.pieces import Piece


def trace(world: World, clients: Clients, faults: Faults, write: Callable[[str], None]) -> None:
    def note(who: str, what: str) -> None:
        write(f"{world.clock.now:9.5f} {who:9} {what}")

    def on_start(node: Node) -> None:
        assert isinstance(node, Worker | Router)
        note(node.address, " ".join(f"starts as {node.spec}".split()))

    def on_message(end: End, message: object) -> None:
        note(end.node.address, f"from {end.far_address}: {_describe(message)}")

    hooks = world.hooks
    hooks.started.add(on_start)
    hooks.exited.add(lambda node: note(node.address, "exits"))
    hooks.received.add(on_message)
    hooks.lost.add(
        lambda end: note(end.node.address, f"loses its {end.service} stream with {end.far_address}")
    )
    hooks.step_began.add(lambda worker, plan: note(worker.address, f"launches {_describe_plan(plan)}"))
    hooks.step_ran.add(lambda worker, plan: note(worker.address, f"runs {_describe_plan(plan)}"))
    clients.ended.add(lambda completion, ending: note("client", f"{completion.name} ends: {ending!r}"))
    faults.injected.add(lambda kind, victim: note("FAULT", f"{kind}: {victim}"))


def _describe(message: object) -> str:
    match message:
        case pb.AttachRequest():
            pace = [f"pace {_one_line(message.pace)}"] * message.HasField("pace")
            return "; ".join([*map(_one_line, message.commands), *pace])
        case pb.AttachResponse() if not message.HasField("load"):
            return "; ".join(map(_one_line, message.events))
        case pb.AttachResponse(load=load):
            state = f"{load.running} running, {load.waiting} waiting, {load.kv_blocks_spare} spare"
            state += ", draining" * load.draining + ", isolating" * load.isolating
            return "; ".join([*map(_one_line, message.events), state])
        case Piece():
            return f"KV of {message.region.tokens}"
    return str(message)


def _one_line(message: Message) -> str:
    return MessageToString(message, as_one_line=True, use_short_repeated_primitives=True)


def _describe_plan(plan: Plan) -> str:
    return ", ".join(f"{c.key}[{c.position}:{c.position + len(c)}] in {c.blocks}" for c in plan)
