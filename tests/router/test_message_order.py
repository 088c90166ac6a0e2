"""The real dispatchers and worker states, with their messages delivered in any order.

Each link keeps its own order, as a gRPC stream does; links, steps and moves race freely.
"""

import random
from collections import deque
from dataclasses import asdict
from itertools import product

import pytest

from kvctl.worker_process import ROLES
from kvengine.sampling import Sampling
from kvengine.scheduler import Limits
from kvrelay.blocks import KvGeometry
from kvrelay.v1 import worker_pb2 as pb
from kvtransfer.move import MoveError
from kvworker.state import WorkerState
from router.dispatcher import Dispatcher, Job
from router.workers import WorkerView
from tests.support.fake_device import FakeDevice, expected_tokens

GEOMETRY = KvGeometry(1, 1, 1, 1)
BLOCK, LONGEST = 2, 16


class Output:
    def __init__(self, rng):
        self.prompt = rng.choices(range(2), k=rng.randint(1, LONGEST // 2))
        stop = rng.choice([(), (), (0,)])
        self.params = Sampling(max_tokens=rng.randint(1, LONGEST // 2), seed=1, stop_token_ids=stop)
        self.expected, self.tokens, self.disturbed = expected_tokens(self.prompt, self.params), [], False

    def admitted(self, cached_tokens):
        pass

    def kv_arrived(self):
        pass

    def push(self, token_ids, report):
        self.tokens += token_ids
        return len(self.tokens) >= len(self.expected)

    def fail(self, error):
        self.disturbed = True


class Machine:
    def __init__(self, role, rng):
        self.limits = Limits(
            BLOCK, LONGEST // BLOCK + rng.randint(0, 6), rng.randint(1, 4), rng.randint(1, 8)
        )
        self.role, self.state = role, WorkerState(ROLES[role], self.limits, GEOMETRY, "kv")
        self.device, self.plans, self.pulls = FakeDevice(BLOCK), deque(), {}

    def plan(self):
        if len(self.plans) < 2 and (plan := self.state.plan_step()):
            self.plans.append(plan)

    def finish(self):
        if self.plans:
            self.state.finish_step(self.device.run(self.plans.popleft()))

    def copy_a_token(self, machines, rng):
        if not self.pulls:
            return
        pull = rng.choice(list(self.pulls))
        position, source = self.pulls.pop(pull), machines[int(pull.address)]
        try:
            if rng.random() < 0.02:
                raise MoveError("a cut link")
            if position == pull.want.tokens.stop:
                self.state.pull_ended(pull.key)
                return
            if (sequence := source.state.offered(pull.want)).computed > position:
                tokens = range(position, position := position + 1)
                blocks = self.state.accept_piece(pull.key, GEOMETRY.whole(tokens), 2)
                self.device.write(blocks, tokens, source.device.read(sequence.blocks, tokens))
            self.pulls[pull] = position
        except MoveError:
            self.state.pull_failed(pull.key)


class Link:
    def __init__(self, dispatcher, machine, address):
        self.dispatcher, self.machine, self.address = dispatcher, machine, address
        self.attach()

    def attach(self):
        limits = self.machine.limits
        info = pb.WorkerInfo(
            role=self.machine.role,
            block_size=BLOCK,
            max_sequences=limits.max_sequences,
            max_step_tokens=limits.max_step_tokens,
        )
        self.view, self.reports = WorkerView(self.address, info, self.machine.state.load()), deque()
        self.machine.state.attach(self)
        self.dispatcher.add_worker(self.view)

    def cut_and_restore(self):
        self.dispatcher.remove_worker(self.view)
        self.machine.state.detach(self)
        self.attach()

    def command(self):
        if self.view.outbox and (pull := self.machine.state.handle(self, self.view.outbox.pop(0))):
            self.machine.pulls[pull] = pull.want.tokens.start

    def report(self):
        if len(self.reports) < 3:
            state = self.machine.state
            self.reports.append(pb.AttachResponse(events=state.take_events(self), load=state.load()))

    def deliver(self):
        if self.reports:
            self.dispatcher.on_report(self.view, self.reports.popleft())


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
def test_every_request_gets_its_tokens_and_nothing_is_left(seeds):
    for seed in seeds:
        run(seed)


def run(seed):
    rng = random.Random(seed)
    machines = [
        Machine(role, rng) for role in ["prefill"] * rng.randint(1, 2) + ["decode"] * rng.randint(1, 2)
    ]
    dispatchers = [Dispatcher(rng.choice(["strict", "strict", "colocated"]), 100) for _ in range(2)]
    links = [Link(d, m, str(index)) for d, (index, m) in product(dispatchers, enumerate(machines))]
    actions = [action for link in links for action in (link.command, link.report, link.deliver)]
    for m in machines:
        actions += [m.plan, m.finish, lambda m=m: m.copy_a_token(machines, rng)]
    speeds = [rng.choice([1, 1, 5]) for _ in actions]

    def busy():
        pending = any(m.state.scheduler.pool.used or m.state.scheduler.waiting for m in machines)
        return pending or any(d.requests for d in dispatchers) or any(link.view.outbox for link in links)

    requests = []
    for _ in range(5000):
        if len(requests) < 20:
            output, dispatcher = Output(rng), rng.choice(dispatchers)
            spec = pb.SequenceSpec(
                token_ids=output.prompt, prompt_length=len(output.prompt), sampling=asdict(output.params)
            )
            dispatcher.submit([Job(str(len(requests)), spec, output)])
            requests.append((output, dispatcher))
        elif not busy():
            break
        if rng.random() < 0.05:
            output, dispatcher = requests[index := rng.randrange(len(requests))]
            output.disturbed = True
            dispatcher.cancel([str(index)])
        if rng.random() < 0.02:
            rng.choice(links).cut_and_restore()
        for action in rng.choices(actions, speeds, k=100):
            action()
    assert not busy(), f"seed {seed} is stuck"
    assert not any(link.view.promised for link in links), f"seed {seed}"
    for output, _ in requests:
        assert output.tokens == output.expected[: len(output.tokens) if output.disturbed else None], (
            f"seed {seed}"
        )
