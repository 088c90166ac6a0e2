"""What the cluster's facts ask of a worker. Routers and workers read them alike."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from kvrelay.v1 import worker_pb2 as pb

SLEEP = "sleep"


def weights_key(info: pb.WorkerInfo) -> str:
    """An update is only for workers that began on one checkpoint, so a new deployment is free of it."""
    return f"weights {info.first_checkpoint}"


class Goal(NamedTuple):
    checkpoint: pb.Checkpoint | None  # None if the worker has the right one.
    is_asleep: bool
    aborts: bool  # Streams in flight do not get to finish.
    version: int  # It rises with either fact.

    @classmethod
    def of(cls, info: pb.WorkerInfo, facts: Mapping[str, pb.Fact]) -> Self:
        weights, sleep = (facts.get(key, pb.Fact()) for key in (weights_key(info), SLEEP))
        is_new = weights.HasField("checkpoint") and weights.checkpoint.digest != info.kv_traits["weights"]
        aborts = (is_new and weights.aborts) or sleep.aborts
        return cls(
            weights.checkpoint if is_new else None, sleep.is_asleep, aborts, weights.version + sleep.version
        )

    def is_met_by(self, info: pb.WorkerInfo) -> bool:
        return self.checkpoint is None and self.is_asleep == info.is_asleep
