"""Stands in for a runner with plain Python, and fails if a step reads KV that is not its own."""

from collections.abc import Iterable, Sequence

from kvengine.cache.limits import Limits
from kvengine.plan import NO_SLOT, Chunk, Draw, Plan, Sampled, draws_for, settle, tokens_by_key
from kvengine.sampling.params import Sampling

VOCABULARY = 5

# A token's "KV" is all the tokens up to it, so any stale or foreign slot shows. Empty if never written.
Kv = tuple[int, ...]


def _next_token(prefix: Iterable[int], draw: Draw) -> int:
    return hash((*prefix, draw.uniform)) % VOCABULARY  # Numbers hash alike in every process.


def expected_tokens(prompt: Sequence[int], params: Sampling, choice: int = 0) -> list[int]:
    tokens, draw_at = list(prompt), draws_for(params, choice)
    while len(tokens) - len(prompt) < params.max_tokens:
        tokens.append(_next_token(tokens, draw_at(len(tokens))))
        if tokens[-1] in params.stop_token_ids:
            break
    return tokens[len(prompt) :]


def kv_of(tokens: Kv) -> list[Kv]:
    return [tokens[:end] for end in range(1, len(tokens) + 1)]


class FakePool:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._slots: dict[int, Kv] = {}

    def read(self, blocks: Sequence[int], positions: range) -> list[Kv]:
        size, slots = self._block_size, self._slots
        return [slots.get(blocks[position // size] * size + position % size, ()) for position in positions]

    def write(self, blocks: Sequence[int], positions: range, values: Sequence[Kv]) -> None:
        size = self._block_size
        for position, value in zip(positions, values, strict=True):
            self._slots[blocks[position // size] * size + position % size] = value

    def run_bounded(self, chunk: Chunk, known: Kv, accepted: int, window: int) -> None:
        """`known` ends with the chunk's tokens, and `accepted` of them all stand."""
        blocks, values = chunk.window_blocks or [], kv_of(known)
        seen = range(max(0, chunk.position - window + 1), chunk.position)
        assert self.read(blocks, seen) == values[seen.start : seen.stop], f"{chunk.key} read a stale window"
        self.write(blocks, range(chunk.position, len(known)), values[chunk.position :])


class FakeStates(FakePool):
    """A slot holds the tokens that have gone into it."""

    def read(self, blocks: Sequence[int], positions: range) -> list[Kv]:
        return [self._slots.get(blocks[0], ())]

    def write(self, blocks: Sequence[int], positions: range, values: Sequence[Kv]) -> None:
        [self._slots[blocks[0]]] = values

    def run_bounded(self, chunk: Chunk, known: Kv, accepted: int, window: int) -> None:
        source, target, checkpoints = chunk.state
        state = () if source == NO_SLOT else self._slots.get(source)
        assert state == known[: chunk.position], f"{chunk.key} read stale or foreign state"
        self._slots |= {slot: known[:at] for at, slot in checkpoints if chunk.position < at <= len(known)}
        self._slots[target] = known[:accepted]


class FakeDevice(FakePool):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits.block_size)
        self._window, self.pools = limits.window, list[FakePool]([self])  # By cache group.
        if limits.bounded_blocks:
            self.pools.append((FakePool if limits.window else FakeStates)(limits.block_size))
        self._last_tokens: dict[str, list[int]] = {}

    def settled(self, plan: Plan) -> Plan:
        return settle(plan, self._last_tokens)

    def run(self, plan: Plan) -> Sampled:
        sampled = [self._run_chunk(chunk) for chunk in self.settled(plan)]
        self._last_tokens = tokens_by_key(plan, sampled)
        return Sampled(sampled)

    def _run_chunk(self, chunk: Chunk) -> list[int]:
        stored = self.read(chunk.blocks, range(chunk.position))
        prefix, written = stored[-1] if stored else (), []
        assert stored == kv_of(prefix), f"{chunk.key} read stale or foreign KV"
        for token in chunk.token_ids or ():
            prefix += (token,)
            written.append(prefix)
        self.write(chunk.blocks, range(chunk.position, len(prefix)), written)
        prefixes = written[len(written) - len(chunk.draws) :]
        tokens = chunk.standing([*map(_next_token, prefixes, chunk.draws)])
        for pool in self.pools[1:]:
            pool.run_bounded(chunk, prefix, len(prefix) - len(chunk.draws) + len(tokens), self._window)
        return tokens


class HollowDevice(FakeDevice):
    """Stores and checks nothing, and always draws 0, so that long sequences cost no more than short ones."""

    def read(self, blocks: Sequence[int], positions: range) -> list[Kv]:
        return [()] * len(positions)

    def write(self, blocks: Sequence[int], positions: range, values: Sequence[Kv]) -> None:
        pass

    def run(self, plan: Plan) -> Sampled:
        return Sampled([[0] * len(chunk.draws) for chunk in plan])
