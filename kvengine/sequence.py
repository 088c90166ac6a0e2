"""One stream of tokens on a worker. The tokens are the truth; the rest can be recomputed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from kvengine.plan import NO_SLOT, Chunk, Draw, Processing, Score, ScoreOptions, draws_for
from kvengine.sampling.params import Sampling
from kvrelay.blocks import BlockHash, block_hashes, root_hash

if TYPE_CHECKING:
    from kvengine.sampling.logits_processor import LogitsProcessor


class Status(Enum):
    NEW = auto()
    WAITING = auto()  # It has no blocks.
    LOADING = auto()  # It has blocks, which are being saved, or filled from a lower tier or a peer's cache.
    RECEIVING = auto()  # It has blocks, which another worker's KV is being copied to.
    RUNNING = auto()
    PAUSED = auto()  # It takes no more steps, and keeps its blocks for another worker to copy.
    PREEMPTED = auto()
    ENDED = auto()


class Outgoing(Enum):
    KEPT = auto()
    OFFERED = auto()  # Another worker may read its blocks.
    HANDING_OFF = auto()  # It is offered, and pauses after its next token.


class Isolation(Enum):
    SHARED = auto()
    GATED = auto()  # It will have the worker to itself, but takes no step until the router says so.
    ISOLATED = auto()


# Every step asks for these, and a lookup through the class is several times slower.
NEW, WAITING, LOADING, RECEIVING, RUNNING, PAUSED, PREEMPTED, ENDED = Status
KEPT, OFFERED, HANDING_OFF = Outgoing
SHARED, GATED, ISOLATED = Isolation
_NEXT_STATES: dict[Enum, set[Enum]] = {
    NEW: {WAITING, RECEIVING},
    WAITING: {LOADING, RUNNING, ENDED},
    LOADING: {RUNNING, WAITING, ENDED},
    RECEIVING: {RUNNING, ENDED},
    RUNNING: {PAUSED, PREEMPTED, ENDED},
    PAUSED: {ENDED},
    PREEMPTED: {WAITING},
    KEPT: {OFFERED},
    OFFERED: {OFFERED, HANDING_OFF},  # After a failed transfer, it is offered again.
    GATED: {ISOLATED},
}


class Adapter(NamedTuple):
    """A LoRA adapter. See `Adapter` in worker.proto."""

    id: str
    path: str
    revision: str = ""


@dataclass(eq=False, slots=True)
class Sequence:
    key: str
    token_ids: list[int]
    prompt_length: int
    params: Sampling
    choice: int = 0
    cache_salt: str = ""
    # Each of these three changes only through `become`.
    status: Status = field(default=NEW, init=False)
    outgoing: Outgoing = KEPT
    isolation: Isolation = SHARED
    received_kv: bool = False  # It came from another worker.
    peer_blocks: int = 0  # So many of its blocks can be fetched from another worker's cache.
    scores_prompt: bool = False
    processor: "LogitsProcessor | None" = None
    batch: bool = False  # It gets what interactive sequences leave.
    adapter: Adapter | None = None
    lora_slot: int = NO_SLOT  # Where the device has that, while it runs.
    lacks_adapter: bool = field(init=False)
    # Its targets, under adaptive placement.
    first_token_seconds: float = math.inf
    per_token_seconds: float = math.inf
    has_default_targets: bool = False
    # By the scheduler's clock: when its first token is due, and when it had its first here, at what length.
    first_token_due: float = math.inf
    reply_began: tuple[float, int] | None = None
    is_late: bool = False  # It will miss its first-token target, and has let others go first.

    order: int | None = None  # Among prompts, the lowest is computed first.
    uncached: int = 0  # Of its tokens, when it began to wait.
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # Tokens whose KV is stored.
    scheduled: int = 0  # Those, and the ones in steps still in flight.
    unconfirmed: int = 0  # Tokens that steps in flight will sample.
    in_doubt: int = 0  # Draft tokens in those steps. Each accepted one adds to `scheduled` and the tokens.
    processed: int = 0  # Generated tokens that `processor` has been given.
    scores: list[Score] = field(default_factory=list)  # Not yet reported.
    block_hashes: list[BlockHash] = field(default_factory=list)  # As far as they have been asked for.
    # Stored, since every step asks several times. For that reason too, the properties avoid `len(self)`.
    max_length: int = field(init=False)
    draw_at: Callable[[int], Draw] = field(init=False)
    _needs_processor: bool = field(init=False)
    _score_options: ScoreOptions | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.max_length, self.lacks_adapter = self.prompt_length + self.params.max_tokens, bool(self.adapter)
        self.draw_at, self._needs_processor = draws_for(self.params, self.choice), self.params.needs_processor
        self._score_options = ScoreOptions.of(self.params)

    def __len__(self) -> int:
        return len(self.token_ids)

    def become(self, state: Status | Outgoing | Isolation) -> None:
        kind = type(state).__name__.lower()
        if state not in _NEXT_STATES.get(now := getattr(self, kind), ()):
            raise RuntimeError(f"{self.key} cannot go from {now.name} to {state.name}")
        setattr(self, kind, state)

    @property
    def finished(self) -> bool:
        length = len(self.token_ids)
        stopped = length > self.prompt_length and self.token_ids[-1] in self.params.stop_token_ids
        return stopped or length >= self.max_length

    @property
    def unscheduled(self) -> int:
        """Tokens that a step could take up now."""
        length = len(self.token_ids) + self.unconfirmed
        is_last = self.unconfirmed and (self.outgoing is HANDING_OFF or length >= self.max_length)
        if is_last or self.isolation is GATED or self.lacks_adapter:
            return 0
        # The last token draws, so it waits for the logits processor.
        return length - self.scheduled - (self._needs_processor and self.processor is None)

    @property
    def longest(self) -> int:
        """Its length once the steps in flight have ended, if all their draft tokens are accepted."""
        return len(self.token_ids) + self.unconfirmed + self.in_doubt

    def next_chunk(self, count: int) -> Chunk:
        """Counts its tokens as scheduled."""
        start, unconfirmed = self.scheduled, self.unconfirmed
        end = self.scheduled = start + count
        token_ids = None if unconfirmed else self.token_ids[start:end]
        draws = () if end < len(self.token_ids) + unconfirmed else (self.draw_at(end),)
        chunk = Chunk(self.key, start, token_ids, self.blocks, draws, None, self.params.logprobs)
        if self._score_options:
            chunk.score_options = self._score_options
            if chunk.logprobs is None and self.scores_prompt and start + 1 < self.prompt_length:
                chunk.logprobs = 0  # For the prompt's sake. The reply's later steps need no scores.
        if not draws:
            return chunk
        self.unconfirmed += 1
        if self.in_doubt:
            chunk.spare_draws = tuple(map(self.draw_at, range(end + 1, end + 1 + self.in_doubt)))
        if self.processor:
            unseen = self.token_ids[self.prompt_length + self.processed :]
            chunk.processing = Processing(self.processor, unseen)
            self.processed = end - self.prompt_length
        return chunk

    def add_drafts(self, chunk: Chunk, draft_ids: list[int]) -> None:
        """Lengthens the chunk that was just planned. `draft_ids` has one more for each draft in doubt."""
        chunk.num_drafts, first = len(draft_ids) - self.in_doubt, chunk.position + 1
        draws = tuple(map(self.draw_at, range(first, first + 1 + len(draft_ids))))
        chunk.draws, chunk.spare_draws = draws[: 1 + chunk.num_drafts], draws[1 + chunk.num_drafts :]
        if chunk.token_ids is None:
            chunk.continuation = draft_ids
        else:
            chunk.token_ids += draft_ids
        self.in_doubt += chunk.num_drafts

    def take_tokens(self, chunk: Chunk, tokens: list[int]) -> list[int]:
        """Appends what a chunk with drafts gave, up to a token that ends the sequence, and returns those."""
        before = len(self.token_ids)
        for token in tokens:
            self.token_ids.append(token)
            if self.finished:
                break
        new = self.token_ids[before:]
        # A later chunk in flight has moved on by as much. The KV of wrong draft tokens will be overwritten.
        self.in_doubt, self.scheduled = self.in_doubt - chunk.num_drafts, self.scheduled + len(new) - 1
        if self.processor and self.unconfirmed:
            self.processed += len(new) - 1
        return new

    def block_hash(self, index: int, block_size: int) -> BlockHash:
        if (known := len(self.block_hashes)) <= index:
            parent = self.block_hashes[-1] if known else root_hash(self.cache_salt)
            tokens = self.token_ids[known * block_size : (index + 1) * block_size]
            self.block_hashes += block_hashes(parent, tokens, block_size)
        return self.block_hashes[index]
