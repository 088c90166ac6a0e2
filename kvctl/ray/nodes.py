"""Which of Ray's nodes has room for a member."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import ray
from ray._private.state import available_resources_per_node

from kvctl.ray.deployment import Deployment, Kind, Pool, Resources, Template
from kvrelay.errors import StartupError

HEAD = "node:__internal_head__"
_ROUNDING = 1e-6


@dataclass
class Node:
    id: str
    free: Resources
    kinds: list[Kind] = field(default_factory=list)  # Of its members.
    total: Resources = field(default_factory=dict)

    def fits(self, template: Template) -> bool:
        if template.needs_own_node and template.kind in self.kinds:
            return False
        return all(self.free.get(name, 0) + _ROUNDING >= need for name, need in template.resources.items())

    def take(self, template: Template) -> None:
        self.kinds.append(template.kind)
        for name, need in template.resources.items():
            self.free[name] -= need


def live_nodes() -> list[Node]:
    free = available_resources_per_node()
    return [
        Node(node["NodeID"], free.get(node["NodeID"], {}), total=node["Resources"])
        for node in ray.nodes()
        if node["Alive"]
    ]


def choose_node(template: Template, nodes: Iterable[Node]) -> Node | None:
    """Replicas spread out. Routers prefer the head, whose address clients know; workers avoid it."""

    def crowding(node: Node) -> tuple[int, bool, int]:
        return (
            node.kinds.count(template.kind),
            (HEAD in node.free) != (template.kind == "router"),
            len(node.kinds),
        )

    return min((node for node in nodes if node.fits(template)), key=crowding, default=None)


def may_start(template: Template, nodes: Sequence[Node]) -> bool:
    """With no node for it, a member waits for a new one. But Ray would put a router beside another."""
    if not template.needs_own_node or choose_node(template, nodes):
        return True
    # Not by what is free, which lags behind a router that has just been stopped.
    return not any(
        all(node.total.get(name, 0) >= 2 * need for name, need in template.resources.items())
        for node in nodes
        if template.kind in node.kinds
    )


def shortage(template: Template, nodes: Sequence[Node]) -> str:
    most = {name: max((node.free.get(name, 0) for node in nodes), default=0) for name in template.resources}
    needs = {name: f"{need:g} {name}" for name, need in template.resources.items()}
    if lacking := [name for name in needs if most[name] + _ROUNDING < template.resources[name]]:
        return "; ".join(
            f"it needs {needs[name]}, and no node has more than {most[name]:g} free" for name in lacking
        )
    together = [*needs.values(), *["no other router on its ports"] * template.needs_own_node]
    return f"it needs a node with {' and '.join(together)}"


def check_room(deployment: Deployment, held: Iterable[tuple[str, Resources]]) -> None:
    """`held` is what this deployment's members have now, by node: they would give it up."""
    nodes = {node.id: node for node in live_nodes()}
    for node_id, resources in held:
        for name, amount in resources.items() if node_id in nodes else ():
            nodes[node_id].free[name] = nodes[node_id].free.get(name, 0) + amount
    for template, least, _ in choosiest_first(deployment, list(nodes.values())):
        for index in range(least):
            if not (node := choose_node(template, nodes.values())):
                reason = shortage(template, list(nodes.values()))
                raise StartupError(
                    f"Ray has no room for {template.kind} {index + 1} of {least}: {reason}. "
                    "If the cluster adds nodes by itself, set ray.wait_for_nodes"
                )
            node.take(template)


def choosiest_first(deployment: Deployment, nodes: Sequence[Node]) -> list[Pool]:
    """Or a pool that can run anywhere might take the only place where another can."""
    return sorted(deployment.pools.values(), key=lambda pool: sum(node.fits(pool.template) for node in nodes))
