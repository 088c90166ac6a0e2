"""What a router knows of a worker: its last news, and what has been sent to it since."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.blocks import blocks_to_admit
from kvrelay.step_time import StepCost
from kvrelay.v1 import inference_pb2, worker_pb2
from router.dispatch.pace import Pace

# Of a worker's sequences and blocks, and of the queue. The rest is kept for interactive requests.
BATCH_SHARE = 0.75
_RECENT_SECONDS = 3
# A link that was slow once is tried again some day.
_LINK_MEMORY_SECONDS = 120
_NEARLY_FULL = 0.9
# What it counts for that all a worker's streams must read one more adapter, that it must be loaded too, and
# each wait for a slot.
_STEPS_TO_ADD, _STEPS_TO_LOAD, _STEPS_FOR_A_SLOT = 12, 24, 128
_STATUS_OF_INFO, _STATUS_OF_LOAD = (
    set(kind.DESCRIPTOR.fields_by_name) & set(inference_pb2.WorkerStatus.DESCRIPTOR.fields_by_name)
    for kind in (worker_pb2.WorkerInfo, worker_pb2.WorkerLoad)
)


class Demand(NamedTuple):
    """What one placement asks of a worker."""

    length: int
    max_length: int
    prompt_tokens: int
    isolated: bool = False
    batch: bool = False
    loaded: int = 0  # Cached tokens that are not on its device yet.
    adapter: str = ""  # Its id.


class Route(NamedTuple):
    worker: "WorkerView"
    demand: Demand
    # Who takes over after the first token, if anyone.
    receiver: tuple["WorkerView", Demand] | None = None
    peer: "WorkerView | None" = None  # From whose cache it fetches a prefix.


@dataclass
class _Promised:
    blocks: int = 0
    isolated: int = 0
    batch_sequences: int = 0
    batch_tokens: int = 0
    # Of interactive sequences.
    prompts: int = 0
    prompt_tokens: int = 0
    streams: int = 0
    stream_tokens: int = 0


@dataclass(eq=False, slots=True)
class WorkerView:
    """It keeps as plain numbers what placement reads, since a message's fields are slow to read."""

    address: str
    info: worker_pb2.WorkerInfo
    load: worker_pb2.WorkerLoad
    # Placements that `load` does not count yet, by key.
    promised: dict[str, Demand] = field(default_factory=dict)
    outbox: worker_pb2.AttachRequest = field(default_factory=worker_pb2.AttachRequest)
    pace: Pace = field(default_factory=Pace)  # The last that it was asked for.
    is_retired: bool = False  # It has left this router's share, and only finishes what it has.
    is_outdated: bool = False  # It is to get other weights or to sleep, so no job begins on it.
    cached: dict[int, int] = field(default_factory=dict)  # The tier of each cached block, by its short hash.
    fetch_seconds: float = 0  # For a token from another worker's cache.
    # By source, how long a transfer paused its sequence, for each token of it.
    link_lag: dict[str, float] = field(default_factory=dict)
    # Of the last few seconds.
    prompt_share: float = 0
    decode_share: float = 0
    heard_at: float = 0
    ticked_at: float = 0
    _load_at_tick: worker_pb2.WorkerLoad = field(init=False)
    _promised: _Promised = field(default_factory=_Promised)

    # Of `info`.
    id: str = field(init=False)
    role: str = field(init=False)  # Adaptive placement may change it.
    is_for_batch: bool = field(init=False)
    kv_id: str = field(init=False)
    cache_id: str = field(init=False)  # Equal for workers that can use each other's cached prefixes.
    block_size: int = field(init=False)
    blocks_to_resume: int = field(init=False)
    _max_sequences: int = field(init=False)
    _max_loras: int = field(init=False)

    # Of `load`, with what is promised.
    cost: StepCost = field(init=False)
    is_draining: bool = field(init=False)
    is_reserved: bool = field(init=False)  # For a sequence that must run alone.
    is_full: bool = field(init=False)  # Even for a prompt that preempts batch work.
    sequences: int = field(init=False)
    streams: int = field(init=False)  # Interactive sequences that decode here, or will.
    decode_seconds: float = field(init=False)  # A step of those.
    prompt_tokens: int = field(init=False)  # Those of interactive sequences, that no step has taken up.
    _prompts: int = field(init=False)
    _batch_sequences: int = field(init=False)
    _blocks_spare: int = field(init=False)
    _adapters_loaded: frozenset[str] = frozenset()
    _adapters_in_use: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        info, self._load_at_tick = self.info, self.load
        self.id, self.role, self.is_for_batch = info.id, info.role, info.role == "throughput"
        self.kv_id, self.block_size, self.blocks_to_resume = (
            info.kv_id,
            info.block_size,
            info.blocks_to_resume,
        )
        self.cache_id = f"{info.kv_id} {info.numerics_id}" if info.shares_prefixes else info.id
        self._max_sequences, self._max_loras = info.max_sequences, info.max_loras
        self.update(self.load)

    def update(self, load: worker_pb2.WorkerLoad) -> None:
        self.load, self.cost = load, StepCost(*load.step_cost[: len(StepCost._fields)])
        self.is_draining = load.draining
        self._add_up()

    def take_outbox(self) -> worker_pb2.AttachRequest:
        request, self.outbox = self.outbox, worker_pb2.AttachRequest()
        return request

    def tick(self, now: float) -> None:
        # Silence means that nothing has happened, but only once news would have been due.
        known_until = max(self.heard_at, now - self.pace.news_seconds)
        if (elapsed := known_until - self.ticked_at) <= 0:
            return
        load, before, self._load_at_tick, self.ticked_at = (
            self.load,
            self._load_at_tick,
            self.load,
            known_until,
        )
        weight = 1 - math.exp(-elapsed / _RECENT_SECONDS)
        prompts, streams = (
            load.prompt_seconds - before.prompt_seconds,
            load.decode_seconds - before.decode_seconds,
        )
        self.prompt_share = min(1, self.prompt_share + weight * (prompts / elapsed - self.prompt_share))
        self.decode_share = min(1, self.decode_share + weight * (streams / elapsed - self.decode_share))
        self.fetch_seconds *= (kept := math.exp(-elapsed / _LINK_MEMORY_SECONDS))
        if self.link_lag:
            self.link_lag = {source: lag * kept for source, lag in self.link_lag.items() if lag > 1e-9}

    def note_lag(self, source: str, per_token: float) -> None:
        self.link_lag[source] = (self.link_lag.get(source, 0) * 3 + per_token) / 4

    def note_fetch(self, per_token: float) -> None:
        self.fetch_seconds = (self.fetch_seconds * 3 + per_token) / 4

    def promise(self, key: str, demand: Demand) -> None:
        self.promised[key] = demand
        self._count(demand, +1)
        self._add_up()

    def settle(self, key: str) -> None:
        if demand := self.promised.pop(key, None):
            self._count(demand, -1)
            self._add_up()

    @property
    def is_open(self) -> bool:
        """To new jobs."""
        return not (self.is_draining or self.is_retired or self.load.fault)

    @property
    def addresses(self) -> list[str]:
        """Of its ranks."""
        return [self.address, *self.info.rank_addresses]

    @property
    def lone_step_seconds(self) -> float:
        """As timed at its start, unless its steps since show that the machine was busy then."""
        return min(self.info.lone_step_seconds, 2 * self.cost.decode_step(1, 0) or math.inf)

    @property
    def hit_rate(self) -> float:
        load = self.load
        cached = load.prompt_tokens_cached + load.prompt_tokens_from_host + load.prompt_tokens_from_disk
        return cached / max(1, cached + load.prompt_tokens_computed)

    @property
    def is_cache_full(self) -> bool:
        info = self.info
        blocks = (
            info.kv_blocks_total + info.bounded_blocks_total + info.host_blocks_total + info.disk_blocks_total
        )
        return len(self.cached) + self.load.kv_blocks_used >= blocks * _NEARLY_FULL

    def steps_to_get(self, adapter: str) -> int:
        """What its adapter would cost a reply here, roughly."""
        if not adapter:
            return 0
        is_new = adapter not in self._adapters_in_use
        if (waits := len(self._adapters_in_use) + is_new - self._max_loras) > 0:
            return _STEPS_FOR_A_SLOT * waits
        return is_new * (_STEPS_TO_ADD if adapter in self._adapters_loaded else _STEPS_TO_LOAD)

    def tokens_ahead_of(self, prompt_tokens: int) -> int:
        """A worker takes shorter prompts first."""
        return min(self.prompt_tokens, prompt_tokens * self._prompts)

    def wants(self, prompt_tokens: int, *, batch: bool = False) -> bool:
        """With a step's worth ahead of this prompt, the worker cannot go idle, and needs no more yet."""
        queued = self.load.batch_backlog_tokens + self._promised.batch_tokens
        return (queued if batch else self.tokens_ahead_of(prompt_tokens)) < self.info.max_step_tokens

    def has_room(self, demand: Demand) -> bool:
        """A guess. The worker has the last word, since other routers send to it too."""
        # A prompt can preempt batch work. A transfer cannot, since it is granted or refused at once.
        preempts, others = bool(demand.prompt_tokens) and not demand.batch, self._batch_sequences
        if self.is_full or (not preempts and self.sequences >= self._max_sequences):
            return False
        left = self._blocks_spare - self._blocks(demand)
        if demand.batch and others and not self.is_for_batch:
            is_within_share = others + 1 <= BATCH_SHARE * self._max_sequences
            return is_within_share and left >= (1 - BATCH_SHARE) * self.info.kv_blocks_total
        return left >= 0 or (preempts and left + self.load.batch_blocks >= 0)

    def status(self) -> inference_pb2.WorkerStatus:
        states = {
            "draining": self.load.draining,
            "failed": self.load.fault,
            "asleep": self.info.is_asleep,
            "updating": self.is_outdated,
        }
        state = next((name for name, holds in states.items() if holds), "ready")
        status = inference_pb2.WorkerStatus(state=state, address=self.address)
        for source, names in ((self.info, _STATUS_OF_INFO), (self.load, _STATUS_OF_LOAD)):
            for name in names:
                setattr(status, name, getattr(source, name))
        status.current_role, status.tensor_parallel_size = self.role, 1 + len(self.info.rank_addresses)
        return status

    def _add_up(self) -> None:
        load, promised = self.load, self._promised
        self.sequences = load.running + load.waiting + len(self.promised)
        self.streams = load.streams + promised.streams
        self.decode_seconds = self.cost.decode_step(self.streams, load.stream_tokens + promised.stream_tokens)
        self.prompt_tokens = load.backlog_tokens - load.batch_backlog_tokens + promised.prompt_tokens
        self._prompts = load.prompts + promised.prompts
        self._batch_sequences = load.batch_sequences + promised.batch_sequences
        self._blocks_spare = load.kv_blocks_spare - promised.blocks
        if self._max_loras:
            coming = (one.adapter for one in self.promised.values() if one.adapter)
            self._adapters_in_use = frozenset([*load.adapters_running, *load.adapters_waiting, *coming])
            self._adapters_loaded = frozenset(load.adapters_loaded)
        self.is_reserved = load.isolating or promised.isolated > 0
        self.is_full = (
            self.is_reserved or self.sequences - max(0, self._batch_sequences - 1) >= self._max_sequences
        )

    def _count(self, demand: Demand, sign: int) -> None:
        promised = self._promised
        # Like the worker, keep back one block for each sequence.
        promised.blocks += sign * (self._blocks(demand) + 1)
        promised.isolated += sign * demand.isolated
        if demand.batch:
            promised.batch_sequences += sign
            promised.batch_tokens += sign * demand.prompt_tokens
            return
        promised.prompts += sign * (demand.prompt_tokens > 0)
        promised.prompt_tokens += sign * demand.prompt_tokens
        if demand.max_length > demand.length + 1:
            promised.streams += sign
            promised.stream_tokens += sign * demand.length

    def _blocks(self, demand: Demand) -> int:
        """A cached prefix counts as shared with running sequences. If it is not, the prompt may wait."""
        size, cached = self.block_size, demand.length - (demand.prompt_tokens or demand.length)
        return blocks_to_admit(demand.length, demand.max_length, size) - (cached - demand.loaded) // size
