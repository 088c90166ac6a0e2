"""Gathers the settings from flags, variables and a config file."""

import logging
import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from kvrelay.errors import StartupError
from kvrelay.files import read_text
from kvrelay.settings import Settings
from kvrelay.vllm_settings import Translation

log = logging.getLogger(__name__)

_SECRETS = ("api-key", "cluster-token", "redis-url")
_KEY_SETTINGS = ("api_key", "api_key_file")
_GIVEN_TOGETHER = (
    ("ssl_certfile", "ssl_keyfile"),
    ("cluster_certfile", "cluster_keyfile", "cluster_ca_certs"),
)


class Gathered(NamedTuple):
    settings: Settings
    without_effect: list[str]  # The flags of vLLM's that were accepted, and change nothing.

    def log_unused(self) -> None:
        if self.without_effect:
            log.warning("these flags of vLLM's have no effect here: %s", ", ".join(self.without_effect))


def load_settings(flags: dict[str, Any], config_file: Path | None = None) -> Settings:
    return merge_settings(flags, read_config(config_file))


def merge_settings(flags: dict[str, Any], of_file: dict[str, Any]) -> Settings:
    gathered = gather_settings(flags, of_file)
    gathered.log_unused()
    return gathered.settings


def gather_settings(
    flags: dict[str, Any], of_file: dict[str, Any], *, starts_workers: bool = True
) -> Gathered:
    """Flags win over the environment, which wins over the file. A flag of None was not given."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    written = {name: value for name, value in of_file.items() if value is not None}
    # Each source by itself, so that the order holds between a flag of vLLM's and the setting that it means.
    sources = [
        Translation(one, starts_workers=starts_workers)
        for one in (written, EnvSettingsSource(Settings)(), given)
    ]
    values = {name: value for source in sources for name, value in source.values.items()}
    values.pop("ray", None)  # For `kvrelay ray`.
    # Any other blank counts as unset. These were meant to keep callers out, so a router must refuse them.
    blanks = [
        name
        for name in _KEY_SETTINGS
        if of_file.get(name, "unset") is None or os.environ.get(f"KVRELAY_{name.upper()}") == ""
    ]
    if blanks and not any(map(values.get, _KEY_SETTINGS)):
        values["api_key"] = [""]
    without_effect = dict.fromkeys(flag for source in sources for flag in source.without_effect)
    return Gathered(check_settings(values), list(without_effect))


def check_settings(values: dict[str, Any]) -> Settings:
    if "model" not in values:
        raise StartupError(
            "no model was given; name one, as in: kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    try:
        settings = Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name, given_value = str(first["loc"][0]).replace("_", "-"), first["input"]
        problem = "there is no such setting" if first["type"] == "extra_forbidden" else first["msg"]
        # A misspelt name may hold a secret too.
        hidden = name in _SECRETS or first["type"] == "extra_forbidden"
        raise StartupError(f"{name}{'' if hidden else f' = {given_value!r:.200}'}: {problem}") from None
    for names in _GIVEN_TOGETHER:
        if len({getattr(settings, name) is None for name in names}) > 1:
            raise StartupError(f"give all or none of --{', --'.join(names).replace('_', '-')}")
    if settings.allow_unauthenticated and (settings.api_key or settings.api_key_file):
        raise StartupError("give either API keys or --allow-unauthenticated, not both")
    if settings.host == "::" and not socket.has_dualstack_ipv6():
        settings.host = "0.0.0.0"  # Every address, on a machine whose kernel has no IPv6.
    if settings.activation_quantization == "fp8" and settings.quantization in ("int8", "int4"):
        raise StartupError(f"--activation-quantization fp8 needs FP8 weights, not {settings.quantization}")
    if settings.kv_disk_path and not settings.enable_prefix_caching:
        raise StartupError(
            "--kv-disk-path keeps a prefix cache, so it cannot go with --no-enable-prefix-caching"
        )
    if (settings.lora_modules or settings.lora_root or settings.enable_moe_lora) and not settings.enable_lora:
        raise StartupError("--lora-modules, --lora-root and --enable-moe-lora need --enable-lora")
    if taken := settings.lora_paths.keys() & {settings.public_name, *settings.model_aliases}:
        raise StartupError(f"--lora-modules: {min(taken)} is the model's own name")
    if "eos_token_id" in settings.hf_overrides:
        raise StartupError("--hf-overrides cannot change eos_token_id; send stop_token_ids with each request")
    if settings.prefill_workers + settings.decode_workers == 0:
        raise StartupError("prefill-workers and decode-workers are both 0; at least one worker is needed")
    return settings


def read_config(path: Path | None) -> dict[str, Any]:
    try:
        values = yaml.safe_load(read_text(path) if path else "") or {}
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"cannot read {path}: line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold `name: value` lines")
    return {str(name).replace("-", "_"): value for name, value in values.items()}
