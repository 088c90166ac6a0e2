"""Every setting, defined once: each is a flag, a `KVRELAY_*` variable and a key in a config file."""

import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

Dtype = Literal["auto", "float32", "float16", "bfloat16"]
Pool = Literal["prefill", "decode", "throughput"]
POOLS: tuple[Pool, ...] = get_args(Pool)
_SPECULATIVE_BY_POOL = tuple(f"{pool}_speculative" for pool in POOLS)
Placement = Literal["adaptive", "strict", "colocated"]
# A list in a file, a repeated flag, or a variable with commas.
Several = Annotated[
    list[str], NoDecode, BeforeValidator(lambda v: str(v).split(",") if isinstance(v, str | int) else v)
]
# A mapping in a file, or JSON in a flag or variable.
JsonObject = Annotated[
    dict[str, Any], NoDecode, BeforeValidator(lambda v: json.loads(v) if isinstance(v, str) else v)
]
OptionalPath = Annotated[Path | None, BeforeValidator(lambda v: v or None)]
OWNER_VARIABLE = "KVRELAY_OWNER_PID"  # `kvrelay serve` ends once that process is no longer its parent.
# A comma would split it in metrics and variables.
ADAPTER_NAME = re.compile(r"[\w./:@+-]{1,200}", re.ASCII)
ADAPTER_NAME_FORM = "a name has up to 200 letters, digits and . _ / : @ + -"


def _as_named_paths(given: Any) -> list[str]:
    """It also takes a mapping of names to paths, and vLLM's objects with a `name` and a `path`."""
    if isinstance(given, str):
        is_json = given.lstrip().startswith(("{", "["))
        return _as_named_paths(json.loads(given) if is_json else [*map(_checked, given.split(","))])
    if isinstance(given, dict):
        pairs = [(given["name"], given["path"])] if {"name", "path"} <= given.keys() else given.items()
        return [_checked(f"{name}={path or ''}") for name, path in pairs]
    if not isinstance(given, list):
        raise ValueError("each must be NAME=PATH")
    found = [
        own
        for one in given
        for own in (
            [_checked(one)] if isinstance(one, str) and not one.startswith("{") else _as_named_paths(one)
        )
    ]
    if repeated := [
        name for name, count in Counter(one.partition("=")[0] for one in found).items() if count > 1
    ]:
        raise ValueError(f"two adapters are named {repeated[0]}")
    return found


def _checked(named_path: str) -> str:
    name, _, path = map(str.strip, named_path.partition("="))
    if not (path and ADAPTER_NAME.fullmatch(name)):
        raise ValueError(f"each must be NAME=PATH, and {ADAPTER_NAME_FORM}")
    return f"{name}={path}"


def expanded(path: str | Path) -> Path:
    """As a shell would: `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


class ClusterSettings(BaseSettings):
    """For routers and workers alike."""

    model_config = SettingsConfigDict(
        env_prefix="KVRELAY_", env_ignore_empty=True, coerce_numbers_to_str=True
    )

    model: str = Field(min_length=1, description="A name on the Hugging Face hub, or a folder.")
    revision: str | None = Field(None, description="The hub branch, tag or commit to load.")
    served_model_name: str | None = Field(None, description="The model's name in the APIs, if not MODEL.")
    load_format: Literal["auto", "dummy"] = Field(
        "auto", description="dummy makes up weights from the config alone."
    )
    hf_overrides: JsonObject = Field({}, description="Keys to replace in the model's config.json, as JSON.")

    enable_lora: bool = Field(False, description="Serve LoRA adapters beside the model.")

    redis_url: str | None = Field(
        None, repr=False, description="redis:// or rediss://, with the password if any."
    )
    cluster_token: str | None = Field(
        None,
        pattern="^[!-~]+$",
        repr=False,
        description="The secret that routers and workers show each other; on one machine, it is made.",
    )
    cluster_certfile: Path | None = Field(
        None, description="A PEM certificate for the name kvrelay, for mutual TLS inside the cluster."
    )
    cluster_keyfile: Path | None = Field(None, description="The private key of --cluster-certfile.")
    cluster_ca_certs: Path | None = Field(
        None, description="The authority that signed the cluster's certificates."
    )
    drain_seconds: float = Field(
        30, ge=0, le=1e6, description="How long a router or worker may take to drain."
    )

    log_format: Literal["text", "json"] = Field(
        "text", description="How logs are written, to standard error."
    )
    log_level: Literal["info", "warning", "error"] = Field("info", description="info logs each request.")
    otlp_traces_endpoint: str | None = Field(
        None, description="Send OpenTelemetry spans to this OTLP gRPC URL, such as http://localhost:4317."
    )


class RouterSettings(ClusterSettings):
    host: str = Field("127.0.0.1", min_length=1, description="The address that both APIs listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The HTTP port; 0 picks a free one.")
    grpc_port: int = Field(50051, ge=0, le=65535, description="The gRPC port; 0 picks a free one.")
    grpc_max_connection_age: float | None = Field(
        None, ge=1, le=1e6, description="Seconds after which a gRPC client reconnects, for its next calls."
    )
    chat_template: Path | None = Field(
        None, description="A Jinja file to use instead of the model's template."
    )
    default_chat_template_kwargs: JsonObject = Field(
        {}, description="Variables for the chat template, as JSON. A request's own come first."
    )
    generation_config: str = Field(
        "auto",
        min_length=1,
        description="Where sampling defaults come from: auto is the model, vllm gives neutral ones, "
        "or a folder with a generation_config.json.",
    )
    override_generation_config: JsonObject = Field(
        {}, description="Sampling defaults that replace those of --generation-config, as JSON."
    )
    tool_call_parser: str = Field(
        "auto", description="How the model writes tool calls, by vLLM's name; auto goes by its chat template."
    )
    reasoning_parser: str = Field(
        "auto",
        description="How the model marks its thinking, by vLLM's name; auto goes by its chat template.",
    )
    model_aliases: Several = Field([], description="Further names that requests may give the model.")
    lora_modules: Annotated[list[str], NoDecode, BeforeValidator(_as_named_paths)] = Field(
        [], description="An adapter as NAME=PATH, with a folder or a name on the hub; may be repeated."
    )
    lora_root: OptionalPath = Field(
        None, description="Lets admins load adapters at run time, from this folder or from the hub."
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"] = Field(
        "raw_logprobs",
        description="What replies give: processed is after penalties, temperature and filters.",
    )
    weight_update_root: OptionalPath = Field(
        None, description="Lets admins replace the weights at run time, by checkpoints in this folder."
    )
    enable_sleep_mode: bool = Field(False, description="Lets admins have the workers free their devices.")
    enable_prefix_caching: bool = Field(True, description="Whether requests reuse the KV of earlier prompts.")
    allowed_origins: Several = Field(
        [], description="Sites whose web pages may call the HTTP API (CORS), or *."
    )

    api_key: Several = Field(
        [], repr=False, description="A key that clients must send, as KEY or 'KEY TENANT'; may be repeated."
    )
    api_key_file: Path | None = Field(None, description="More keys, one to a line; reloaded when it changes.")
    allow_unauthenticated: bool = Field(
        False, description="With no keys, serve anyone who can reach --host, instead of making a key."
    )
    tenant_limit: Several = Field(
        [],
        description="'TENANT concurrent=N requests-per-minute=N tokens-per-minute=N', or any of the three; "
        "* stands for each other tenant. May be repeated.",
    )
    ssl_certfile: Path | None = Field(None, description="A PEM certificate for TLS on both APIs.")
    ssl_keyfile: Path | None = Field(None, description="The private key of --ssl-certfile.")

    placement: Placement = Field(
        "adaptive", description="Whether to disaggregate the phases where it pays, always or never."
    )
    ttft_target_ms: float | None = Field(
        None, ge=1, le=1e9, description="The time to a first token to aim for; 2000 if only the other is set."
    )
    tpot_target_ms: float | None = Field(
        None,
        ge=1,
        le=1e9,
        description="The time per token to aim for. With neither target, throughput comes first.",
    )
    api_server_count: int | None = Field(
        None,
        ge=1,
        le=64,
        description="The router's processes; by default one for every 4 GPU workers started with it.",
    )
    max_queued_requests: int = Field(
        4096, ge=1, description="Requests that may wait in the router; more are refused."
    )
    max_queue_seconds: float = Field(
        300, gt=0, le=1e6, description="How long a request may wait for its turn."
    )
    worker_wait_seconds: float = Field(
        60, ge=0, le=1e6, description="How long a request may wait while no worker could run it."
    )


class WorkerSettings(ClusterSettings):
    role: Pool | None = Field(None, description="The pool that a worker joins.")
    worker_host: str = Field("127.0.0.1", min_length=1, description="The address that workers listen on.")
    worker_port: int = Field(0, ge=0, le=65535, description="A worker's port; 0 picks a free one.")
    advertise_host: str | None = Field(
        None, description="Where others reach a worker, if not at --worker-host."
    )
    advertise_port: int | None = Field(
        None, ge=1, le=65535, description="In place of --worker-port, for others."
    )
    health_port: int | None = Field(
        None, ge=1, le=65535, description="A port for a worker's gRPC health checks, which need no token."
    )
    max_step_seconds: float = Field(120, ge=1, le=1e6, description="A worker exits if one step takes longer.")

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes GPUs if there are any.")
    kernels: Literal["auto", "cpu", "triton", "torch"] = Field(
        "auto", description="auto suits the device; torch is a slow reference."
    )
    deterministic: bool = Field(
        False, description="On GPUs, give the same tokens in any batch, at a cost in speed."
    )
    threads_per_worker: int | None = Field(
        None, ge=1, le=1024, description="A fixed count; by default the busy workers share all cores."
    )
    dtype: Dtype = Field("auto", description="How weights are stored; auto keeps the checkpoint's format.")
    quantization: Literal["none", "fp8", "int8", "int4"] = Field(
        "none", description="Round the weights to this format as they load."
    )
    activation_quantization: Literal["auto", "none", "fp8"] = Field(
        "auto", description="Whether FP8 weights multiply FP8 inputs; auto does so on FP8 tensor cores."
    )
    kv_cache_dtype: Literal[Dtype, "int8", "fp8"] = Field(
        "auto", description="How KV is stored; auto follows the weights that are not quantised."
    )

    speculative: str = Field(
        "none",
        min_length=1,
        description="Speculative decoding: ngram, mtp for the model's own head, or a draft model's name or "
        "folder.",
    )
    prefill_speculative: str | None = Field(
        None, description="In place of --speculative, in the prefill pool."
    )
    decode_speculative: str | None = Field(None, description="In place of --speculative, in the decode pool.")
    throughput_speculative: str | None = Field("none", description="--speculative for the throughput pool.")

    max_loras: int = Field(8, ge=1, le=1024, description="The most adapters in one batch.")
    max_lora_rank: int = Field(16, ge=1, le=512, description="The highest rank that an adapter may have.")
    enable_moe_lora: bool = Field(
        False,
        description="Lets adapters change routed experts too, for which each slot takes far more memory.",
    )
    max_cpu_loras: int | None = Field(
        None,
        ge=1,
        description="The adapters that a worker keeps in host memory; by default twice --max-loras.",
    )

    tensor_parallel_size: int = Field(
        1, ge=1, le=64, description="The ranks in each worker: a process each, and on GPUs a GPU each."
    )
    prefill_tensor_parallel_size: int | None = Field(
        None, ge=1, le=64, description="In place of --tensor-parallel-size, in the prefill pool."
    )
    decode_tensor_parallel_size: int | None = Field(
        None, ge=1, le=64, description="In place of --tensor-parallel-size, in the decode pool."
    )
    throughput_tensor_parallel_size: int | None = Field(
        None, ge=1, le=64, description="In place of --tensor-parallel-size, in the throughput pool."
    )

    block_size: int = Field(
        16, ge=1, le=65536, description="Tokens per KV block. Multiples of 16 waste nothing."
    )
    num_kv_blocks: int | None = Field(
        None, ge=1, description="Blocks per worker, if not sized from free memory."
    )
    max_model_len: int | None = Field(
        None, ge=2, description="The most tokens in a prompt and its reply together."
    )
    max_num_seqs: int | None = Field(
        None,
        ge=1,
        le=65536,
        description="The most sequences that a worker runs at once: 64 on CPU, 256 to 1024 on GPU.",
    )
    max_num_batched_tokens: int | None = Field(
        None, ge=1, le=1 << 20, description="A step's token budget: 128 on CPU, 1024 to 8192 on GPU."
    )
    throughput_max_num_seqs: int | None = Field(
        None, ge=1, le=65536, description="In place of --max-num-seqs, in the throughput pool."
    )
    throughput_max_num_batched_tokens: int | None = Field(
        None, ge=1, le=1 << 20, description="In place of --max-num-batched-tokens, in the throughput pool."
    )
    swap_space: float = Field(
        0,
        ge=0,
        le=1e4,
        description="GiB of host memory for each rank's evicted KV; 0 means 1 with --kv-disk-path.",
    )
    kv_disk_path: OptionalPath = Field(
        None, description="A folder for evicted KV, which outlives restarts. Workers may share it."
    )
    kv_disk_space: float = Field(16, gt=0, le=1e6, description="GiB that each worker may use there.")
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="The share of each GPU's memory to use."
    )
    kv_transport: Literal["auto", "grpc", "ipc", "nixl", "nccl", "gloo"] = Field(
        "auto", description="The KV transfer backend; auto takes the best that two workers share."
    )


class Settings(WorkerSettings, RouterSettings):
    prefill_workers: int = Field(
        1,
        ge=0,
        description="How many prefill workers to start. Unset, serve starts none if GPUs are too few.",
    )
    decode_workers: int = Field(1, ge=0, description="How many decode workers to start.")
    throughput_workers: int = Field(
        0, ge=0, description="How many workers to start for batch requests alone."
    )

    def workers_in(self, pool: str) -> int:
        return int(getattr(self, f"{pool}_workers"))

    def for_pool(self, pool: str) -> "Settings":
        """With the pool's own values in place of the general ones."""
        own = {name: getattr(self, f"{pool}_{name}", None) for name in WorkerSettings.model_fields}
        if self.speculative == "mtp":  # So that `loads_mtp_head` still sees the other pools use it.
            own |= {name: getattr(self, name) or "mtp" for name in _SPECULATIVE_BY_POOL}
        return self.model_copy(update={name: value for name, value in own.items() if value})

    def for_draft_model(self) -> "Settings":
        """Without what is meant for the main model alone."""
        return self.model_copy(update={"hf_overrides": {}, **dict.fromkeys(_SPECULATIVE_BY_POOL)})

    @property
    def loads_mtp_head(self) -> bool:
        """If one pool drafts with it, all store its KV, or they could not exchange their blocks."""
        return any(getattr(self, name) == "mtp" for name in ("speculative", *_SPECULATIVE_BY_POOL))

    def tp_size_of(self, pool: str) -> int:
        return self.for_pool(pool).tensor_parallel_size

    @property
    def swap_bytes(self) -> int:
        """Of each rank. KV reaches the disk through host memory, so that needs some."""
        return int((self.swap_space or bool(self.kv_disk_path)) * (1 << 30))

    @property
    def disk_bytes(self) -> int:
        return int(self.kv_disk_space * (1 << 30)) * bool(self.kv_disk_path)

    @property
    def cpu_loras(self) -> int:
        return self.max_cpu_loras or 2 * self.max_loras

    @property
    def lora_paths(self) -> dict[str, str]:
        """Those of `lora_modules`, by name."""
        return {name: path for name, _, path in (one.partition("=") for one in self.lora_modules)}

    @property
    def first_token_seconds(self) -> float:
        return (self.ttft_target_ms or 2000) / 1e3

    @property
    def rounding(self) -> Literal["fp8", "int8", "int4"] | None:
        return None if self.quantization == "none" else self.quantization

    @property
    def advertised_host(self) -> str:
        return self.advertise_host or self.worker_host

    @property
    def generation_folder(self) -> Path | None:
        is_folder = self.generation_config not in ("auto", "vllm")
        return expanded(self.generation_config) if is_folder else None

    @property
    def public_name(self) -> str:
        return self.served_model_name or self.model
