"""Divides a large fleet's workers among its routers. No I/O.

Every router works this out from the same two lists, so they need not talk. It is rendezvous hashing with
bounded loads: pairs of a router and a worker are taken in the order of their hashes, while both have room.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

# A router watches more only if there are too few routers to cover the fleet otherwise.
WORKERS_PER_ROUTER = 128
_ROUTERS_PER_WORKER = 2
# Of a scarce kind, so that a router still has a choice when one is lost.
_LEAST_OF_A_KIND = 4
_PRIME = (1 << 61) - 1


def divide(routers: Collection[str], workers: Mapping[str, str]) -> dict[str, list[str]]:
    """Each router's share of the addresses. `workers` gives each one's kind: ROLE or ROLE/WEIGHTS_ID.

    Every share has workers of every kind, and every worker is in two shares, if there are two routers.
    """
    by_kind, shares = defaultdict[str, list[str]](list), {router: list[str]() for router in routers}
    for address, kind in workers.items():
        by_kind[kind].append(address)
    for group in by_kind.values() if shares else ():
        quota = max(
            math.ceil(len(group) * WORKERS_PER_ROUTER / len(workers)),
            math.ceil(len(group) * _ROUTERS_PER_WORKER / len(shares)),
            _LEAST_OF_A_KIND,
        )
        for router, address in _pairs(shares, group, quota):
            shares[router].append(address)
    return {router: sorted(share) for router, share in shares.items()}


def others_than(share: Collection[str], workers: Mapping[str, str]) -> dict[str, str]:
    """The role of each worker outside a share, by address."""
    own = set(share)
    return {address: kind.partition("/")[0] for address, kind in workers.items() if address not in own}


def _pairs(routers: Collection[str], workers: list[str], quota: int) -> list[tuple[str, str]]:
    """Gives every worker one more router in each round, so that a new quota changes only the last round."""
    left = [(router, worker) for router in routers for worker in workers]
    if quota >= len(workers):
        return left
    hashes = {name: _hash(name) for name in (*routers, *workers)}
    left.sort(key=lambda pair: hashes[pair[0]] * hashes[pair[1]] % _PRIME)
    taken, of_router, of_worker = list[tuple[str, str]](), Counter[str](), Counter[str]()

    def take(per_router: float, per_worker: int) -> None:
        passed = []
        for pair in left:
            router, worker = pair
            if of_worker[worker] < per_worker and of_router[router] < per_router:
                taken.append(pair)
                of_router[router] += 1
                of_worker[worker] += 1
            else:
                passed.append(pair)
        left[:] = passed

    for rounds in range(1, math.ceil(quota * len(routers) / len(workers)) + 1):
        take(quota, rounds)
    # The last routers with room may already have the last workers that lack one.
    take(math.inf, _ROUTERS_PER_WORKER)
    take(quota, len(routers))
    return taken


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())
