"""Every setting, defined once: each is a flag, a `KVRELAY_*` variable and a key in a config file."""

from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from kvrelay.errors import StartupError, explained

Dtype = Literal["auto", "float32", "float16", "bfloat16"]
Placement = Literal["strict", "colocated"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="KVRELAY_", env_ignore_empty=True, coerce_numbers_to_str=True
    )

    model: str = Field(min_length=1, description="A name on the Hugging Face hub, or a folder.")
    revision: str | None = Field(None, description="The hub branch, tag or commit to load.")
    served_model_name: str | None = Field(None, description="The model's name in the APIs, if not MODEL.")
    host: str = Field("127.0.0.1", min_length=1, description="The address that both APIs listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The HTTP port; 0 picks a free one.")
    grpc_port: int = Field(50051, ge=0, le=65535, description="The gRPC port; 0 picks a free one.")

    prefill_workers: int = Field(1, ge=0, description="How many prefill workers to start.")
    decode_workers: int = Field(1, ge=0, description="How many decode workers to start.")
    placement: Placement = Field("strict", description="Keep the phases apart, or let every worker do both.")
    max_queued_requests: int = Field(
        4096, ge=1, description="Requests that may wait in the router; more are refused."
    )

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
    load_format: Literal["auto", "dummy"] = Field(
        "auto", description="dummy makes up weights from the config alone."
    )
    dtype: Dtype = Field("auto", description="How weights are stored; auto keeps the checkpoint's format.")
    kv_cache_dtype: Dtype = Field("auto", description="How KV is stored; auto follows the weights.")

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
        description="The most sequences that a worker runs at once: 64 on CPU, 256 on GPU.",
    )
    max_num_batched_tokens: int | None = Field(
        None, ge=1, le=1 << 20, description="The most tokens in one step: 128 on CPU, 2048 on GPU."
    )
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="The share of each GPU's memory to use."
    )
    kv_transport: Literal["auto", "grpc", "ipc", "nccl", "gloo"] = Field(
        "auto", description="How KV moves; auto takes the best that two workers share."
    )

    @property
    def public_name(self) -> str:
        return self.served_model_name or self.model


def load_settings(flags: dict[str, Any], config_file: Path | None = None) -> Settings:
    """Flags win over the environment, which wins over the file. A flag of None was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    values = (_read_config(config_file) if config_file else {}) | EnvSettingsSource(Settings)() | given
    if "model" not in values:
        raise StartupError(
            "no model was given; name one, as in: kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    try:
        settings = Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]).replace("_", "-")
        problem = "there is no such setting" if first["type"] == "extra_forbidden" else first["msg"]
        raise StartupError(f"{name} = {first['input']!r}: {problem}") from None
    if settings.prefill_workers + settings.decode_workers == 0:
        raise StartupError("prefill-workers and decode-workers are both 0; at least one worker is needed")
    return settings


def _read_config(path: Path) -> dict[str, Any]:
    with explained(f"cannot read {path}"):
        values = yaml.safe_load(path.read_bytes()) or {}
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold `name: value` lines")
    return {str(name).replace("-", "_"): value for name, value in values.items() if value is not None}
