from collections import Counter

import pytest

from kvrelay.division import WORKERS_PER_ROUTER, divide, others_than


def fleet(count):
    return {f"worker{index}:1": ("prefill", "decode", "decode")[index % 3] for index in range(count)}


def names(count):
    return [f"router{index}" for index in range(count)]


def new_links(before, after):
    return sum(len(set(share) - set(before.get(router, ()))) for router, share in after.items())


@pytest.mark.parametrize(("workers", "routers"), [(0, 1), (2, 5), (WORKERS_PER_ROUTER, 9), (1000, 2)])
def test_a_small_fleet_or_one_with_two_routers_is_not_divided(workers, routers):
    assert divide(names(routers), fleet(workers)) == dict.fromkeys(names(routers), sorted(fleet(workers)))


@pytest.mark.parametrize(("workers", "routers"), [(140, 3), (300, 7), (1000, 5), (1000, 16), (400, 30)])
def test_shares_are_even_overlap_and_have_every_kind(workers, routers):
    kinds = fleet(workers) | {"batch:1": "throughput", "canary:1": "decode/new"}
    shares = divide(names(routers), kinds)
    watchers = Counter(address for share in shares.values() for address in share)
    assert watchers.keys() == kinds.keys()
    assert min(watchers.values()) >= 2
    ordinary = [watchers[address] for address in fleet(workers)]
    assert max(ordinary) - min(ordinary) <= 2
    size = max(WORKERS_PER_ROUTER, 2 * workers / routers)
    for share in shares.values():
        assert len(set(share)) == len(share) == pytest.approx(size, abs=6)
        counts = Counter(kinds[address] for address in share)
        assert counts.keys() == set(kinds.values())
        assert counts["prefill"] == pytest.approx(size / 3, abs=3)


def test_the_order_of_the_lists_does_not_matter():
    assert divide(names(6), fleet(300)) == divide(names(6)[::-1], dict(reversed(fleet(300).items())))


def test_little_changes_when_a_worker_or_a_router_comes_or_goes():
    shares = divide(names(16), fleet(1000))
    for workers in (999, 1001):
        assert new_links(shares, divide(names(16), fleet(workers))) <= 20
    for routers in (15, 17):
        assert new_links(shares, divide(names(routers), fleet(1000))) <= 3 * WORKERS_PER_ROUTER


def test_a_fleet_that_grows_past_one_share_is_divided_by_degrees():
    shares = [divide(names(4), fleet(workers)) for workers in range(120, 280)]
    assert max(map(new_links, shares, shares[1:])) <= 16


def test_the_others_are_named_with_their_roles():
    workers = {"a": "prefill/w", "b": "decode/w", "c": "decode", "d": ""}
    assert others_than(["a"], workers) == {"b": "decode", "c": "decode", "d": ""}
