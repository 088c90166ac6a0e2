"""One stream of tokens on a worker. The tokens are the truth; the rest can be recomputed."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvengine.plan import Score
from kvengine.sampling import Sampling
from kvrelay.blocks import BlockHash, block_hash, root_hash

if TYPE_CHECKING:
    from kvengine.steering import Steering


@dataclass(eq=False, slots=True)
class Sequence:
    key: str
    token_ids: list[int]
    prompt_length: int
    params: Sampling
    choice: int = 0
    cache_salt: str = ""
    # It pauses after one token and keeps its blocks, for another worker to copy.
    hands_off: bool = False
    offered: bool = False  # Another worker may read its blocks.
    moved_in: bool = False
    # It shares the worker with nothing, and takes no step until it is ungated.
    alone: bool = False
    gated: bool = False
    scores_prompt: bool = False
    steering: "Steering | None" = None
    batch: bool = False  # It gets what interactive sequences leave.
    # Its targets, under adaptive placement.
    first_token_seconds: float = math.inf
    per_token_seconds: float = math.inf

    rank: int | None = None  # Prompts are computed in this order.
    uncached: int = 0  # Of its tokens, when it began to wait.
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # Tokens whose KV is stored.
    scheduled: int = 0  # Those, and the ones in steps still in flight.
    unconfirmed: int = 0  # Tokens that steps in flight will sample.
    steered: int = 0  # Generated tokens that `steering` has been given.
    scores: list[Score] = field(default_factory=list)  # Not yet reported.
    _hashes: list[BlockHash] = field(default_factory=list)
    # Stored, since every step asks several times. For that reason too, the properties avoid `len(self)`.
    max_length: int = field(init=False)
    _steers: bool = field(init=False)

    def __post_init__(self) -> None:
        self.max_length, self._steers = self.prompt_length + self.params.max_tokens, self.params.steers

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def finished(self) -> bool:
        length = len(self.token_ids)
        stopped = length > self.prompt_length and self.token_ids[-1] in self.params.stop_token_ids
        return stopped or length >= self.max_length

    @property
    def unscheduled(self) -> int:
        """Tokens that a step could take up now."""
        length = len(self.token_ids) + self.unconfirmed
        if self.gated or (self.unconfirmed and (self.hands_off or length >= self.max_length)):
            return 0
        # The last token draws, so it waits for the steering.
        return length - self.scheduled - (self._steers and self.steering is None)

    def block_hash(self, index: int, block_size: int) -> BlockHash:
        while (known := len(self._hashes)) <= index:
            parent = self._hashes[-1] if known else root_hash(self.cache_salt)
            self._hashes.append(
                block_hash(parent, self.token_ids[known * block_size : (known + 1) * block_size])
            )
        return self._hashes[index]
