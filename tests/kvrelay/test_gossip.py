"""Facts spread over any links, with messages in any order that keeps each link's own."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from kvrelay.gossip import Gossip, Neighbour
from kvrelay.v1 import worker_pb2 as pb


class Net:
    def __init__(self, rng):
        self.routers, self.workers = [Gossip() for _ in range(3)], [Gossip() for _ in range(3)]
        self._rng, self.links = rng, {}

    def link(self, router, worker):
        up, down = deque(), deque()
        of_router, of_worker = Neighbour(up.append), Neighbour(down.append)
        self.links[router, worker] = (worker, of_worker, up), (router, of_router, down)
        router.meet(of_router, worker.greeting())

    def cut(self, pair):
        for member, neighbour, _ in self.links.pop(pair):
            member.leave(neighbour)

    def deliver(self, count=10**6):
        while count and (busy := [end for ends in self.links.values() for end in ends if end[2]]):
            member, neighbour, queue = self._rng.choice(busy)
            member.hear(neighbour, queue.popleft())
            count -= 1

    def values(self):
        return [
            {key: one.adapter.id for key, one in member.facts.items()}
            for member in self.routers + self.workers
        ]

    def link_in_a_chain(self):
        for index, router in enumerate(self.routers):
            for worker in self.workers[index : index + 2]:
                if (router, worker) not in self.links:
                    self.link(router, worker)


def fact(key, value):
    return pb.Fact(key=key, adapter=pb.Adapter(id=value))


@given(st.randoms(), st.integers(0, 2), st.booleans())
def test_the_publisher_hears_only_once_everyone_has_it(rng, publisher, has_loop):
    net, seen = Net(rng), []
    net.link_in_a_chain()
    if has_loop:
        net.link(net.routers[2], net.workers[0])
    net.deliver()
    net.routers[publisher].publish(fact("a", "1"), 5, lambda: seen.append(net.values()))
    net.deliver()
    assert seen == [[{"a": "1"}] * 6]


@given(st.randoms(), st.lists(st.sampled_from(["publish", "link", "cut", "deliver"]), max_size=40))
def test_all_agree_and_every_call_ends_whatever_happens_to_links(rng, actions):
    net, ended = Net(rng), []
    for index, action in enumerate(actions):
        pair = rng.choice(net.routers), rng.choice(net.workers)
        if action == "publish":
            pair[0].publish(fact(rng.choice("ab"), str(index)), rng.randrange(3), lambda: ended.append(1))
        elif action == "deliver":
            net.deliver(rng.randrange(4))
        elif (action == "cut") == (pair in net.links):
            net.cut(pair) if action == "cut" else net.link(*pair)
    net.link_in_a_chain()
    net.deliver()
    assert net.values() == net.values()[:1] * 6
    assert len(ended) == actions.count("publish")


def test_a_later_change_stands_although_its_clock_is_behind():
    member = Gossip()
    member.publish(fact("a", "first"), 100, lambda: None)
    member.publish(fact("a", "second"), 7, lambda: None)
    assert member.facts["a"].adapter.id == "second"
