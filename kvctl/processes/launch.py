"""What a router's or worker's process is started with."""

from pathlib import Path

from pydantic import BaseModel

from kvrelay.settings import Settings


class Shared(BaseModel):
    """The descriptors that a router's API processes have in common."""

    numbers: int
    http: int
    grpc: int


class Launch(BaseModel):
    settings: Settings
    folder: Path
    answers: bool = False  # Whether a router answers each list of workers with its links and the demand.
    shared: Shared | None = None  # Set for one of a router's API processes, which `index` then numbers.
    # The rest is for each rank of a worker.
    checks_adapters: bool = False  # Only as a cluster starts. Later, a bad one must not keep a worker out.
    memory_bytes: int = 0
    cores: int = 1
    board_descriptor: int | None = None  # Set if all the ranks share those cores.
    ranks: int = 1  # Of all the workers on this machine.
    index: int = 0  # Of the worker's first rank among them.

    @classmethod
    def alone(cls, role: str, settings: Settings, folder: Path, memory_bytes: int, cores: int) -> "Launch":
        """For a worker that has all of that to itself."""
        tp_size = settings.tp_size_of(role)
        cores = settings.threads_per_worker or max(1, cores // tp_size)
        return cls(
            settings=settings, folder=folder, memory_bytes=memory_bytes // tp_size, cores=cores, ranks=tp_size
        )

    @property
    def own_cores(self) -> int:
        return self.cores if self.board_descriptor is None else max(1, self.cores // self.ranks)

    @property
    def descriptors(self) -> tuple[int, ...]:
        """Those that the process must inherit."""
        if self.shared:
            return tuple(self.shared.model_dump().values())
        return () if self.board_descriptor is None else (self.board_descriptor,)
