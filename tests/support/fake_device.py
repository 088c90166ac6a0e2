"""Stands in for a runner with plain Python, and fails if a step reads KV that is not its own."""

from kvengine.plan import Draw, Sampled

VOCABULARY = 5


def _next_token(prefix, draw):
    return hash((*prefix, draw.uniform)) % VOCABULARY


def expected_tokens(prompt, params):
    tokens = list(prompt)
    while len(tokens) - len(prompt) < params.max_tokens:
        tokens.append(_next_token(tokens, Draw.at(params, 0, len(tokens))))
        if tokens[-1] in params.stop_token_ids:
            break
    return tokens[len(prompt) :]


class FakeDevice:
    """A token's "KV" is all the tokens up to it, so any stale or foreign slot shows."""

    def __init__(self, block_size):
        self._block_size, self._slots, self._last_sampled = block_size, {}, {}

    def read(self, blocks, positions):
        return [self._slots[self._slot(blocks, position)] for position in positions]

    def write(self, blocks, positions, values):
        for position, value in zip(positions, values, strict=True):
            self._slots[self._slot(blocks, position)] = value

    def run(self, plan):
        sampled = [self._run_chunk(chunk) for chunk in plan]
        self._last_sampled = {chunk.key: new[-1] for chunk, new in zip(plan, sampled, strict=True) if new}
        return Sampled(sampled)

    def _run_chunk(self, chunk):
        stored = self.read(chunk.blocks, range(chunk.position))
        prefix = stored[-1] if stored else ()
        assert stored == [prefix[: position + 1] for position in range(chunk.position)]
        for token in chunk.token_ids or [self._last_sampled[chunk.key]]:
            prefix += (token,)
            self.write(chunk.blocks, [len(prefix) - 1], [prefix])
        return [_next_token(prefix, draw) for draw in chunk.draws]

    def _slot(self, blocks, position):
        return blocks[position // self._block_size], position % self._block_size
