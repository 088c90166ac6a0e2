"""What routers and workers must agree on about a worker's load."""

from kvrelay.v1.worker_pb2 import WorkerLoad


def has_gained_room(old: WorkerLoad, new: WorkerLoad) -> bool:
    """Whether a job that found no place under `old` might find one under `new`."""
    return (
        new.running + new.waiting < old.running + old.waiting
        or new.waiting < old.waiting
        or new.kv_blocks_spare > old.kv_blocks_spare
        or new.backlog_tokens < old.backlog_tokens
        or new.streams < old.streams
        or new.batch_sequences != old.batch_sequences
        or new.isolating < old.isolating
    )
