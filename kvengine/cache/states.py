"""The bounded cache of recurrent layers. A *slot* holds all their state after one position.

A sequence has one slot, which each step overwrites. A *checkpoint* is a copy that a step leaves in a spare
slot as it passes the end of a block. It enters the prefix cache under that block's hash.
"""

from dataclasses import dataclass, field

from kvengine.cache.block_pool import BlockPool
from kvengine.cache.limits import Limits
from kvengine.plan import MOST_CHECKPOINTS, NO_SLOT, Chunk, StateSlots
from kvengine.sequence import Sequence
from kvrelay.blocks import BlockHash


@dataclass(slots=True)
class _State:
    plain: StateSlots  # For a chunk that only goes on in the sequence's own slot.
    start: int
    source: int  # The checkpoint at `start`, until the first chunk has read it.
    wanted: list[int]  # Positions for checkpoints, beside the reply's regular ones.
    planned: int  # No chunk so far can have gone beyond this.
    unconfirmed: dict[int, int] = field(default_factory=dict)  # The slots of checkpoints, by position.
    last_of_reply: BlockHash = b""


class StateCache:
    can_step = True

    def __init__(self, limits: Limits) -> None:
        self.pool, self._size = BlockPool(limits.bounded_blocks), limits.block_size
        self._interval = self._whole_blocks(limits.checkpoint_tokens) or self._size
        self._margin, self._places = limits.prompt_margin, limits.max_sequences
        self._states: dict[Sequence, _State] = {}

    @property
    def has_room(self) -> bool:
        return self.pool.free >= 2

    def blocks_to_resume(self, end: int) -> range:
        return range(max(0, end - 1), end)

    def admit(self, sequence: Sequence, start: int, kv_end: int, cached: list[int]) -> None:
        [slot], [source] = self.pool.allocate(1), cached or [NO_SLOT]
        wanted = sorted({kv_end, self._whole_blocks(sequence.prompt_length - self._margin)})
        self._states[sequence] = _State(StateSlots(slot, slot), start, source, wanted, start)

    def prepare(self, sequence: Sequence, chunk: Chunk) -> None:
        """A step writes a checkpoint only if it really passes that position, drafts or no."""
        state, end = self._states[sequence], sequence.scheduled + sequence.in_doubt
        if end // self._size > state.planned // self._size:
            self._plan_checkpoints(sequence, state, end)
        state.planned, chunk.state = max(state.planned, end), state.plain
        if chunk.position == state.start or state.unconfirmed:
            source = state.source if chunk.position == state.start else state.plain.target
            ahead = tuple((at, slot) for at, slot in state.unconfirmed.items() if at > chunk.position)
            chunk.state = StateSlots(source, state.plain.target, ahead)

    def confirm(self, sequence: Sequence, computed: int) -> None:
        state = self._states[sequence]
        if state.source != NO_SLOT and computed > state.start:
            self.pool.release([state.source])
            state.source = NO_SLOT
        for position in [one for one in state.unconfirmed if one <= computed]:
            hashed = sequence.block_hash(position // self._size - 1, self._size)
            self.pool.publish(slot := state.unconfirmed.pop(position), hashed)
            self.pool.release([slot])
            if position not in state.wanted:  # Of a reply, only the latest is likely to be asked for.
                if (older := self.pool.find(state.last_of_reply)) is not None:
                    self.pool.evict_first(older)
                state.last_of_reply = hashed

    def tokens_to_send(self, computed: int) -> range:
        return range(computed - 1, computed)

    def receive(self, sequence: Sequence) -> None:
        self._states[sequence].planned = len(sequence)

    def blocks_of(self, sequence: Sequence) -> list[int]:
        return [self._states[sequence].plain.target]

    def detach(self, sequence: Sequence) -> list[int]:
        state = self._states.pop(sequence)
        return [state.plain.target, *state.unconfirmed.values(), *{state.source} - {NO_SLOT}]

    def release(self, blocks: list[int]) -> None:
        self.pool.release(blocks)

    def _plan_checkpoints(self, sequence: Sequence, state: _State, end: int) -> None:
        """Only in the first chunk that may pass a position, since a later one may begin beyond it."""
        regular = end - end % self._interval
        is_due = regular > max(sequence.prompt_length - self._margin, len(sequence) - 1 - self._interval)
        for position in sorted({*state.wanted, regular * is_due}, reverse=True):
            is_spare = self.pool.free > self._places - len(self._states) + 1
            is_new = state.planned < position <= end and self._checkpoint(sequence, position) is None
            if is_new and is_spare and len(state.unconfirmed) < MOST_CHECKPOINTS:
                [state.unconfirmed[position]] = self.pool.allocate(1)

    def _checkpoint(self, sequence: Sequence, position: int) -> int | None:
        if position > len(sequence):
            return None
        return self.pool.find(sequence.block_hash(position // self._size - 1, self._size))

    def _whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self._size
