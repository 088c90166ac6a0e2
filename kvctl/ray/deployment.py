"""What should run on Ray: the settings, and the config file's `ray` section."""

import hashlib
import json
import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, ValidationError

from kvrelay.config import check_settings
from kvrelay.errors import StartupError
from kvrelay.settings import ClusterSettings, RouterSettings, Settings, WorkerSettings, expanded

Kind = Literal["router", "prefill", "decode", "throughput"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Resources = dict[str, float]  # By Ray's names.

_GPU_WORKERS_PER_PROCESS = 4
_PROCESS_BYTES = 256 << 20
_MOST_PROCESSES, _MOST_WITHOUT_CPUS = 64, 8
_CONNECTION_SECONDS = 60.0


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class RouterOptions(_Section):
    replicas: int = Field(default=1, ge=1, le=1000)
    max_replicas: int | None = Field(default=None, ge=1, le=1000)
    target_utilization: float = Field(default=0.6, gt=0, lt=1)
    cpus: NonNegativeFloat = 0
    resources: dict[str, NonNegativeFloat] = {}


class PoolOptions(_Section):
    max_workers: int | None = Field(default=None, ge=1, le=1000)
    # Both are for each rank.
    cpus: int = Field(default=1, ge=1)
    gpus: float | None = Field(default=None, ge=0, le=1)
    accelerator_type: str | None = None
    resources: dict[str, NonNegativeFloat] = {}
    settings: dict[str, Any] = {}


class RayOptions(_Section):
    router: RouterOptions = RouterOptions()
    prefill: PoolOptions = PoolOptions()
    decode: PoolOptions = PoolOptions()
    throughput: PoolOptions = PoolOptions()
    scale_up_seconds: NonNegativeFloat = 10
    cooldown_seconds: NonNegativeFloat = 120
    wait_for_nodes: bool = False
    env: dict[str, str] = {}


class Template(BaseModel):
    """All that a member is made from."""

    kind: Kind
    settings: Settings
    resources: Resources
    env: dict[str, str]
    api_server_count: int = 1  # A router's. Unless the settings give it, its node's cores may lower it.

    @cached_property  # The controller asks for each member.
    def revision(self) -> str:
        """Only what this kind uses counts, so that a change to workers leaves the routers alone."""
        used = (RouterSettings if self.kind == "router" else WorkerSettings).model_fields
        own = {name for name in used if not name.startswith(("prefill_", "decode_", "throughput_"))}
        facts = self.settings.for_pool(self.kind).model_dump(mode="json", include=own)
        if self.kind != "router" and self.settings.loads_mtp_head:  # Even if only another pool drafts.
            facts["loads_mtp_head"] = True
        if self.api_server_count > 1:
            facts["processes"] = self.api_server_count
        text = json.dumps([facts, self.resources, self.env], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    @property
    def is_tensor_parallel(self) -> bool:
        return self.kind != "router" and self.settings.tp_size_of(self.kind) > 1

    @property
    def needs_own_node(self) -> bool:
        return self.kind == "router" and bool(self.settings.port or self.settings.grpc_port)


class Pool(NamedTuple):
    template: Template
    least: int
    most: int


class Deployment(BaseModel):
    pools: dict[Kind, Pool]
    scale_up_seconds: float
    cooldown_seconds: float
    wait_for_nodes: bool
    router_utilization: float = RouterOptions().target_utilization
    is_stopping: bool = False

    @property
    def settings(self) -> Settings:
        return self.pools["router"].template.settings

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    @classmethod
    def of(
        cls, settings: Settings, options: RayOptions, *, has_gpus: bool, running: "Deployment | None" = None
    ) -> "Deployment":
        settings = _with_absolute_paths(settings)
        pools: dict[Kind, Pool] = {}
        for kind in KINDS[1:]:
            pool, least = getattr(options, kind), settings.workers_in(kind)
            template = _worker_template(kind, settings, pool, options.env, has_gpus)
            pools[kind] = Pool(template, least, pool.max_workers or least)
            if pool.max_workers and not 1 <= least <= pool.max_workers:
                raise StartupError(f"{kind}-workers = {least}: it must be from 1 to ray.{kind}.max_workers")
        routers = _router_pool(settings, options, pools.values(), running)
        return cls(
            pools={"router": routers, **pools},
            router_utilization=options.router.target_utilization,
            **options.model_dump(include=set(cls.model_fields)),
        )

    def revisions_with_weights_of(self, worker: Template) -> list[str]:
        """Its own, and those of the pools that it is meant to serve beside, if they store weights alike."""

        def form(template: Template) -> tuple[str, str]:
            return template.settings.dtype, template.settings.quantization

        is_current = self.pools[worker.kind].template.revision == worker.revision
        others = [self.pools[kind].template for kind in KINDS[1:] if is_current and self.pools[kind].most]
        return sorted({one.revision for one in (worker, *others) if form(one) == form(worker)})

    def scaled(self, counts: dict[Kind, int]) -> "Deployment":
        """For a pool that scales itself, a count is its new lower bound."""
        pools = dict(self.pools)
        for kind, count in counts.items():
            template, least, most = pools[kind]
            floor = int(kind == "router" or least < most)
            if not floor <= count <= 1000:
                raise StartupError(f"{kind} = {count}: it must be from {floor} to 1000")
            pools[kind] = Pool(template, count, max(count, most) if least < most else count)
        if not (pools["prefill"].least or pools["decode"].least):
            raise StartupError(
                "the prefill and decode pools would both be empty; `kvrelay ray down` stops a deployment"
            )
        return self.model_copy(update={"pools": pools})


def check_options(section: object) -> RayOptions:
    try:
        return RayOptions.model_validate(section)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "there is no such option" if first["type"] == "extra_forbidden" else first["msg"]
        raise StartupError(f"{'.'.join(map(str, ('ray', *first['loc'])))}: {problem}") from None


def _router_pool(
    settings: Settings, options: RayOptions, workers: Iterable[Pool], running: Deployment | None
) -> Pool:
    router = options.router
    least, most = router.replicas, router.max_replicas or router.replicas
    if least > most:
        raise StartupError(f"ray.router.replicas = {least}: it must be from 1 to ray.router.max_replicas")
    if least < most and not settings.grpc_max_connection_age:  # Or no gRPC client would move to a new router.
        settings = settings.model_copy(update={"grpc_max_connection_age": _CONNECTION_SECONDS})

    def template(count: int) -> Template:
        # It reserves only the CPUs that it was given, since a head usually offers none.
        memory: Resources = {"memory": (count + 1) * _PROCESS_BYTES} if count > 1 else {}
        resources = _without_zeros(memory | router.resources | {"CPU": router.cpus})
        return Template(
            kind="router", settings=settings, resources=resources, env=options.env, api_server_count=count
        )

    count = settings.api_server_count or _fitting_processes(workers, most, router.cpus)
    old = running.pools["router"].template if running else None
    if old and template(larger := max(count, old.api_server_count)).revision == old.revision:
        count = larger  # Spare processes are not worth a restart.
    return Pool(template(count), least, most)


def _fitting_processes(workers: Iterable[Pool], routers: int, cpus: float) -> int:
    """For the largest sizes, and in doublings, so that few changes of size restart the routers."""
    on_gpus = sum(
        most * min(template.resources.get("GPU", 0), 1)
        for template, _, most in workers
        if template.settings.device != "cpu"
    )
    needed = max(1, on_gpus / routers / _GPU_WORKERS_PER_PROCESS)
    return max(1, min(1 << math.ceil(math.log2(needed)), int(cpus or _MOST_WITHOUT_CPUS), _MOST_PROCESSES))


def _worker_template(
    kind: Kind, shared: Settings, pool: PoolOptions, env: dict[str, str], has_gpus: bool
) -> Template:
    own = {name.replace("-", "_"): value for name, value in pool.settings.items()}
    if strays := own.keys() - (WorkerSettings.model_fields.keys() - ClusterSettings.model_fields):
        raise StartupError(f"ray.{kind}.settings.{min(strays)}: workers have no such setting of their own")
    settings = check_settings(shared.model_dump() | own)
    wants_gpu = settings.device == "cuda" or (settings.device == "auto" and has_gpus)
    gpus = float(wants_gpu) if pool.gpus is None else pool.gpus
    settings.gpu_memory_utilization *= gpus or 1
    # This is how Ray itself asks for a type.
    accelerator = {f"accelerator_type:{pool.accelerator_type}": 0.001} if pool.accelerator_type else {}
    if (ranks := settings.tp_size_of(kind)) > 1 and gpus % 1:
        raise StartupError(f"ray.{kind}.gpus = {gpus:g}: each tensor-parallel rank needs a whole GPU")
    resources = _without_zeros(pool.resources | accelerator | {"CPU": pool.cpus * ranks, "GPU": gpus * ranks})
    return Template(kind=kind, settings=settings, resources=resources, env=env)


def _without_zeros(resources: Resources) -> Resources:
    return {name: amount for name, amount in resources.items() if amount}


def _with_absolute_paths(settings: Settings) -> Settings:
    """Actors have another working folder."""
    paths: dict[str, Any] = {
        name: expanded(value).absolute() for name, value in settings if isinstance(value, Path)
    }
    if (folder := expanded(settings.model)).is_dir():
        paths |= {"model": str(folder.absolute()), "served_model_name": settings.public_name}
    paths["lora_modules"] = [
        f"{name}={expanded(path).absolute() if expanded(path).is_dir() else path}"
        for name, path in settings.lora_paths.items()
    ]
    if settings.generation_folder:
        paths["generation_config"] = str(settings.generation_folder.absolute())
    return settings.model_copy(update=paths)
