"""What the dispatcher knows of each completion, and of its assignments to workers."""

from collections.abc import Iterable, MutableSequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvrelay.errors import KvrelayError
from kvrelay.v1 import worker_pb2 as pb
from router.dispatch.prefix import Prefix
from router.dispatch.workers import Demand, WorkerView

# Any loss of a worker counts against all that it ran. After this many with no progress between, a job
# is a suspect and runs alone. One would do, but then every failure would serialise its survivors.
_LOSSES_TO_SUSPECT = 2
_TOKENS_TO_CLEAR = 16
MIXED = "mixed"
# A link that never works would otherwise cost a failed transfer for each token, or each tick of a drain.
TRANSFERS_TO_TRY = 2
_NO_PREFIX = Prefix((), "")


class Origin(NamedTuple):
    """Which kind of worker a completion's tokens have come from."""

    weights_id: str
    numerics_id: str  # Or `MIXED`.


@dataclass(eq=False)
class SharedWeights:
    """Keeps the choices of one request on one set of weights, while a cluster serves two.

    The first placement picks them. Until a token has come, they are free again whenever no choice is placed.
    """

    id: str | None = None
    is_final: bool = False
    assignments: int = 0


class Output(Protocol):
    def admitted(self, cached_tokens: int) -> None: ...

    def kv_arrived(self) -> None: ...

    def set_origin(self, origin: Origin) -> None: ...

    def push(self, token_ids: list[int], report: pb.Event.Tokens) -> bool:
        """Takes new tokens, whose scores are in `report`, and says whether they end the completion."""

    def reject(self, reason: str) -> None: ...

    def fail(self, error: KvrelayError) -> None: ...


@dataclass(eq=False, slots=True)
class Assignment:
    """One placement of a job on one worker."""

    key: str
    job: "Job"
    worker: WorkerView
    served: dict[str, int]  # By tenant, the tokens that count against its turns at the job's priority.
    isolated: bool = False
    admitted: bool = False
    hands_off: bool = False  # It will pause after a token.
    has_tokens: bool = False
    failed_destinations: list[str] = field(default_factory=list)  # A worker's id for each failed transfer.
    # For one that receives KV: the tokens that it has been told of, and those whose KV it has.
    told: int = 0
    arrived: int = 0
    resumed_at: float = 0

    @property
    def can_migrate(self) -> bool:
        job = self.job
        return self is job.owner and not (self.hands_off or self.isolated or job.receiver or job.source)


@dataclass(eq=False, slots=True)
class Job:
    id: str
    sequence: pb.SequenceSpec  # Grows as tokens come.
    output: Output
    vocab_size: int = 0  # What its token ids were checked against.
    origin: Origin | None = None  # Set by its first token, unless it is resumed.
    # An earlier job with the same prompt. After that one's first token, this one will find the prompt cached.
    follows: str | None = None
    tenant: str = ""
    prefix: Prefix = _NO_PREFIX
    weights: SharedWeights | None = None  # None for a request's only choice.

    followers: list[str] = field(default_factory=list)
    epoch: int = 0
    submitted_at: float = 0
    failed_transfers: int = 0
    lacking_adapter: tuple[WorkerView, ...] = ()  # These could not load it.
    owner: Assignment | None = None
    receiver: Assignment | None = None  # The next owner.
    source: Assignment | None = None  # The last owner, until its KV has been copied.
    _losses: int = 0
    _length_at_loss: int = 0
    _sampling_revision: int = field(init=False)  # The oldest that has all the fields that it uses.
    # Of `sequence`. Reading a message's field costs several times as much.
    token_ids: MutableSequence[int] = field(init=False)
    is_batch: bool = field(init=False)
    max_length: int = field(init=False)
    adapter: str = field(init=False)  # Its id.
    _lora_rank: int = field(init=False)

    def __post_init__(self) -> None:
        self.token_ids, self.is_batch = self.sequence.token_ids, self.sequence.batch
        self.max_length = self.sequence.prompt_length + self.sequence.sampling.max_tokens
        self.adapter, self._lora_rank = self.sequence.adapter.id, self.sequence.adapter.rank
        sampling = self.sequence.sampling
        has_lists = sampling.allowed_token_ids or sampling.bad_words or sampling.logprob_token_ids
        is_newer = has_lists or sampling.HasField("prompt_logprobs")
        self._sampling_revision = pb.SAMPLING_REVISION_TOKEN_LISTS if is_newer else 0
        if sampling.logprobs_mode:
            self._sampling_revision = pb.SAMPLING_REVISION_LOGPROBS_MODE

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def weights_id(self) -> str | None:
        """Those that it must run on, if any."""
        return self.origin.weights_id if self.origin else self.weights.id if self.weights else None

    @property
    def is_running(self) -> bool:
        return self.owner is not None and self.owner.admitted

    @property
    def is_suspect(self) -> bool:
        return self._recent_losses >= _LOSSES_TO_SUSPECT

    @property
    def may_disaggregate(self) -> bool:
        return self.max_length - self.length > 1 and self.failed_transfers < TRANSFERS_TO_TRY

    def demand(self, *, prompt: bool = True, reply: bool = True, cached: int = 0, loaded: int = 0) -> Demand:
        """On a worker that does these phases."""
        length = self.length
        return Demand(
            length,
            self.max_length if reply else length,
            (length - cached) * prompt,
            False,
            self.is_batch,
            loaded,
            self.adapter,
        )

    def kv_on(self, worker: WorkerView) -> int:
        """The tokens that a transfer to it would leave out."""
        size = worker.block_size
        return 0 if self.sequence.score_prompt else self.prefix.blocks_among(worker.cached, size) * size

    def cached_on(self, workers: Iterable[WorkerView]) -> dict[WorkerView, int]:
        """The tokens that each would not compute."""
        if self.sequence.score_prompt:
            return dict.fromkeys(workers, 0)
        prefix, cached = self.prefix, {}
        for worker in workers:
            blocks = prefix.blocks_among(worker.cached, size := worker.block_size)
            if blocks and worker.blocks_to_resume:
                blocks = prefix.resumable(worker.cached, size, blocks, worker.blocks_to_resume)
            cached[worker] = blocks * size
        return cached

    def salt_for_transfer(self, source: WorkerView, target: WorkerView) -> str:
        """KV with other bits than the target's own is cached apart, or it would change later tokens."""
        own, theirs = target.info.numerics_id, source.info.numerics_id
        foreign = [theirs] * (theirs != own)
        if self.origin and self.origin.numerics_id not in (own, theirs):
            foreign.append(MIXED)  # Not its text, which a client that resumes may have made up.
        return "/".join([*foreign, self.sequence.cache_salt])  # A tenant's name has no slash.

    def needs_weights(self, weights_id: str) -> bool:
        """Whether it has begun on them, or is about to."""
        return weights_id == (self.weights_id or (self.owner and self.owner.worker.info.weights_id))

    def count_loss(self) -> None:
        self._losses, self._length_at_loss = self._recent_losses + 1, self.length

    def can_run_on(self, worker: WorkerView) -> bool:
        if (weights_id := self.weights_id) is None:
            return not worker.is_outdated and self.fits(worker)
        return weights_id == worker.info.weights_id and not worker.info.is_asleep and self.fits(worker)

    def fits(self, worker: WorkerView) -> bool:
        """Whatever its weights."""
        info = worker.info
        return (
            worker.is_open
            and self.max_length <= info.max_sequence_tokens
            and self.vocab_size <= info.vocab_size
            and (not self._sampling_revision or self._sampling_revision <= info.sampling_revision)
            and (not self._lora_rank or self._lora_rank <= info.max_lora_rank)
        )

    @property
    def _recent_losses(self) -> int:
        return self._losses if self.length < self._length_at_loss + _TOKENS_TO_CLEAR else 0
