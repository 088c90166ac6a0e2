"""What a router knows of a worker: its last report, and what has been sent to it since."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.blocks import blocks_to_admit
from kvrelay.v1 import inference_pb2, worker_pb2


class Demand(NamedTuple):
    """What one placement asks of a worker."""

    length: int
    max_length: int
    prompt_tokens: int
    alone: bool = False


@dataclass(eq=False)
class WorkerView:
    address: str
    info: worker_pb2.WorkerInfo
    load: worker_pb2.WorkerLoad
    # Placements that `load` does not count yet, by key.
    promised: dict[str, Demand] = field(default_factory=dict)
    outbox: list[worker_pb2.Command] = field(default_factory=list)
    _promised_blocks: int = 0
    _promised_tokens: int = 0
    _promised_alone: int = 0

    def promise(self, key: str, demand: Demand) -> None:
        self.promised[key] = demand
        self._count(demand, +1)

    def settle(self, key: str) -> None:
        if demand := self.promised.pop(key, None):
            self._count(demand, -1)

    @property
    def sequences(self) -> int:
        return self.load.running + self.load.waiting + len(self.promised)

    @property
    def backlog_tokens(self) -> int:
        return self.load.backlog_tokens + self._promised_tokens

    @property
    def is_reserved(self) -> bool:
        """For a sequence that must run alone."""
        return self.load.isolating or self._promised_alone > 0

    def has_room(self, demand: Demand) -> bool:
        """A guess. The worker has the last word, since other routers send to it too."""
        if self.sequences >= self.info.max_sequences or self.is_reserved:
            return False
        return self._blocks(demand) <= self.load.kv_blocks_spare - self._promised_blocks

    def status(self) -> inference_pb2.WorkerStatus:
        status = inference_pb2.WorkerStatus(
            state="draining" if self.load.draining else "ready", address=self.address
        )
        for source in (self.info, self.load):
            for name in set(source.DESCRIPTOR.fields_by_name) & set(status.DESCRIPTOR.fields_by_name):
                setattr(status, name, getattr(source, name))
        return status

    def _count(self, demand: Demand, sign: int) -> None:
        # Like the worker, keep back one block for each sequence.
        self._promised_blocks += sign * (self._blocks(demand) + 1)
        self._promised_tokens += sign * demand.prompt_tokens
        self._promised_alone += sign * demand.alone

    def _blocks(self, demand: Demand) -> int:
        return blocks_to_admit(demand.length, demand.max_length, self.info.block_size)
