"""The actor that makes the members match the stored deployment.

It is on no request's path, and keeps nothing that it cannot find again: a member's name holds
its kind and revision.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, cast

import ray
from ray.exceptions import ActorDiedError, RayError

from kvctl.ray import actors, store
from kvctl.ray.autoscaler import Autoscaler
from kvctl.ray.deployment import KINDS, Deployment, Kind, Template
from kvctl.ray.member import Member, Report
from kvctl.ray.nodes import HEAD, Node, choose_node, choosiest_first, live_nodes, may_start, shortage
from kvctl.ray.rollout import Goal, Seen, next_steps
from kvrelay.division import divide, others_than

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.5
_SILENCE_SECONDS = 10
_LINK_SECONDS = 30
_PAUSE_AFTER_ERROR_SECONDS = 5


@dataclass
class _Tracked:
    name: str
    handle: Any
    report: Report = field(default_factory=Report)
    is_draining: bool = False
    # For a router: its share, those of it that it has no link to, and when it last lacked none.
    workers: list[str] | None = None
    others: dict[str, str] = field(default_factory=dict)
    unlinked: set[str] = field(default_factory=set)
    linked_at: float = field(default_factory=time.monotonic)
    task: "asyncio.Task[None] | None" = None

    @property
    def is_cut_off(self) -> bool:
        return bool(self.unlinked) and time.monotonic() - self.linked_at > _LINK_SECONDS

    @property
    def seen(self) -> Seen:
        kind, revision, _ = self.name.split("-")
        state = self.report.state
        if self.is_draining:  # In any other state, it has been restarted and holds nothing.
            state = "draining" if state in ("ready", "draining") else "drained"
        return Seen(self.name, cast(Kind, kind), revision, state)


class Controller:
    def __init__(self, name: str) -> None:
        self._name = name
        self._members: dict[str, _Tracked] = {}
        self._scalers: dict[Kind, Autoscaler] = {}
        self._router_nodes: list[str] = []  # Where routers have stopped. Clients know those addresses.
        self._divided: object = None
        self._status: dict[str, Any] | None = None
        self._task = asyncio.create_task(self._run())

    async def status(self) -> dict[str, Any] | None:
        return self._status

    async def _run(self) -> None:
        found = {
            name: handle for name, handle in actors.find(self._name).items() if name != actors.CONTROLLER
        }
        actors.free_groups(self._name, but=found)
        members = [_Tracked(name, handle) for name, handle in found.items()]
        await asyncio.gather(*(self._ask(member) for member in members))
        for member in members:
            self._track(member)
        while True:
            try:
                if (deployment := store.load(self._name)) and not deployment.is_stopping:
                    self._reconcile(deployment)
                else:  # A command started it just as the deployment went down.
                    ray.kill(ray.get_runtime_context().current_actor)
            except Exception:
                log.exception("could not reconcile")
            await asyncio.sleep(_PERIOD_SECONDS)

    def _reconcile(self, deployment: Deployment) -> None:
        self._divide_workers()
        if deployment.pools["router"].template.needs_own_node:
            self._stop_crowded_routers()
        nodes = live_nodes()
        head = next((node.id for node in nodes if HEAD in node.free), None)
        # The last of a kind drains first, and clients know the head's address best.
        seen = [one.seen for one in sorted(self._members.values(), key=lambda one: one.report.node != head)]
        is_rolling = any(one.revision != deployment.pools[one.kind].template.revision for one in seen)
        for node in nodes:
            node.kinds = [one.seen.kind for one in self._members.values() if one.report.node == node.id]
        goals = {}
        for template, *_ in choosiest_first(deployment, nodes):
            size = self._size(template.kind, deployment, nodes, is_rolling=is_rolling)
            # A router's successor should get its address, and so its node.
            has_room = not template.needs_own_node and bool(choose_node(template, nodes))
            goals[template.kind] = Goal(size, template.revision, has_room)
        is_linked = self._check_links(deployment.pools["router"].template.revision)
        steps = list(next_steps(goals, seen, is_linked=is_linked))
        for action, target in steps:
            if action == "start":
                self._start(deployment.pools[cast(Kind, target)].template, nodes)
            elif action == "drain":
                self._members[target].is_draining = True
                self._members[target].handle.drain.remote()
            else:
                self._stop(self._members[target])
        ready = Counter(one.kind for one in seen if one.state == "ready")
        is_settled = (
            is_linked
            and not (steps or is_rolling)
            and all(one.state in ("ready", "pending") for one in seen)
            and all(ready[kind] >= pool.least for kind, pool in deployment.pools.items())
        )
        self._status = {"digest": deployment.digest, "settled": is_settled} | self._describe(
            deployment, nodes
        )

    def _stop_crowded_routers(self) -> None:
        """Ray knows nothing of ports. It may put a router that waited, or lost its node, beside another."""
        routers = [one for one in self._members.values() if one.seen.kind == "router"]
        serving = {(one.report.node, one.seen.revision) for one in routers if one.seen.state == "ready"}
        for one in routers:
            if one.seen.state == "failed" and (one.report.node, one.seen.revision) in serving:
                self._stop(one)

    def _check_links(self, revision: str) -> bool:
        """An outdated router that stays cut off does not count, or it would block its own replacement."""
        workers, members = set(self._worker_addresses("ready")), self._members.values()
        for one in members:
            is_router = one.seen.kind == "router" and one.seen.state == "ready"
            own = workers.intersection(one.workers or ()) if is_router else set()
            one.unlinked = own.difference(one.report.said.get("linked", ()))
            if not one.unlinked:
                one.linked_at = time.monotonic()
        return all(not one.unlinked or (one.is_cut_off and one.seen.revision != revision) for one in members)

    def _size(self, kind: Kind, deployment: Deployment, nodes: list[Node], *, is_rolling: bool) -> int:
        pool, now = deployment.pools[kind], time.monotonic()
        own = [member.seen for member in self._members.values() if member.seen.kind == kind]
        if kind not in self._scalers:
            self._scalers[kind] = Autoscaler(sum(one.state != "draining" for one in own), now)
        scaler, demand = self._scalers[kind], self._demand(kind, deployment)
        if is_rolling:
            demand = None
            # A member that waits for a node would hold up the rollout.
            scaler.size -= len(own) - sum(node.kinds.count(kind) for node in nodes)
        elif any(one.state in ("starting", "draining") for one in own):
            demand = None
        elif demand and any(one.state != "ready" for one in own):
            demand = min(demand, scaler.size)
        scaler.follow(demand, pool, deployment, now)
        if not may_start(pool.template, nodes):  # A size that it cannot reach would hold up rollouts.
            scaler.size = max(pool.least, min(scaler.size, len(own)))
        return scaler.size

    def _demand(self, kind: Kind, deployment: Deployment) -> float | None:
        if kind == "router":
            loads = [one.report.load for one in self._members.values() if one.seen.state == "ready"]
            known = [load for load in loads if load is not None]
            return sum(known) / deployment.router_utilization if known else None
        pairs = [
            said["demand"][kind] for said in self._said("router", "ready") if kind in said.get("demand", ())
        ]
        return max(running for running, _ in pairs) + sum(queued for _, queued in pairs) if pairs else None

    def _start(self, template: Template, nodes: list[Node]) -> None:
        if not may_start(template, nodes):
            return
        known = [node for node in nodes if template.needs_own_node and node.id in self._router_nodes]
        if node := choose_node(template, known) or choose_node(template, nodes):
            node.take(template)
        place = node.id if node else ""
        name = f"{template.kind}-{template.revision}-{secrets.token_hex(3)}"
        handle = actors.start(
            self._name,
            name,
            Member,
            (self._name, template),
            template.resources,
            place,
            is_group=template.is_tensor_parallel,
        )
        self._track(_Tracked(name, handle, Report(node=place)))

    def _stop(self, member: _Tracked) -> None:
        assert member.task
        member.task.cancel()
        if member.seen.kind == "router" and member.report.node not in self._router_nodes:
            self._router_nodes.append(member.report.node)
        ray.kill(self._members.pop(member.name).handle)
        actors.free_groups(self._name, but=self._members)

    def _track(self, member: _Tracked) -> None:
        async def follow() -> None:
            while True:
                await self._ask(member)
                await asyncio.sleep(_PERIOD_SECONDS)

        self._members[member.name], member.task = member, asyncio.create_task(follow())

    def _divide_workers(self) -> None:
        """A router that drains or is not ready keeps its share."""
        members = [(one, one.seen) for one in self._members.values()]
        workers = {
            one.report.said["address"]: f"{seen.kind}/{one.report.said['weights_id']}"
            for one, seen in members
            if seen.kind != "router" and seen.state in ("ready", "draining")
        }
        routers = {one.name: one for one, seen in members if seen.kind == "router"}
        ready = [name for name, one in routers.items() if one.seen.state == "ready"]
        if self._divided != (ready, workers):
            self._divided = ready, workers
            for name, share in divide(ready, workers).items():
                routers[name].workers, routers[name].others = share, others_than(share, workers)

    async def _ask(self, member: _Tracked) -> None:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                member.report = await member.handle.report.remote(member.workers, member.others)
        except ActorDiedError as error:
            if error.actor_init_failed:  # Such as a node that lacks kvrelay.
                member.report = Report("failed", str(error))
                await asyncio.sleep(_PAUSE_AFTER_ERROR_SECONDS)
            member.report = Report("drained", node=member.report.node)
        except (RayError, TimeoutError):
            member.report = Report("pending", node=member.report.node)

    def _said(self, kind: Kind, *states: str) -> list[dict[str, Any]]:
        members = self._members.values()
        return [one.report.said for one in members if one.seen.kind == kind and one.seen.state in states]

    def _worker_addresses(self, *states: str) -> list[str]:
        return [said["address"] for kind in KINDS[1:] for said in self._said(kind, *states)]

    def _describe(self, deployment: Deployment, nodes: list[Node]) -> dict[str, Any]:
        pools, members = {}, []
        for kind, (template, least, most) in deployment.pools.items():
            own, size = (
                [one for one in self._members.values() if one.seen.kind == kind],
                self._scalers[kind].size,
            )
            placed = sum(node.kinds.count(kind) for node in nodes)
            lacks_room = placed < size and not choose_node(template, nodes)
            pools[kind] = {
                "wanted": size,
                "least": least,
                "most": most,
                "demand": self._demand(kind, deployment),
                "problem": shortage(template, nodes) if lacks_room else "",
            }
            members += [_member_status(one, template) for one in own]
        return {"pools": pools, "members": members}


def _member_status(member: _Tracked, template: Template) -> dict[str, Any]:
    report = member.report
    addresses = {name: report.said[name] for name in ("address", "http", "grpc") if name in report.said}
    return {
        "name": member.name,
        "kind": template.kind,
        "state": member.seen.state,
        "outdated": member.seen.revision != template.revision,
        "problem": f"it has no link to {min(member.unlinked)}; see its log"
        if member.is_cut_off
        else report.problem,
        "node": report.node,
        "pid": report.pid,
        "resources": report.resources,
    } | {name: address.replace("//0.0.0.0:", f"//{report.host}:") for name, address in addresses.items()}
