"""Turns vLLM's flags and values, from a command line or a config file, into settings."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any, get_args

from kvrelay.errors import StartupError
from kvrelay.settings import Settings
from kvrelay.vllm_flags import FLAGS, SYNONYMS, VALUES_WITHOUT_EFFECT

_RENAMED = {"num_gpu_blocks_override": "num_kv_blocks", "shutdown_timeout": "drain_seconds"}
_TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens", "throughput_max_num_batched_tokens")
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_NGRAM = ("ngram", "[ngram]", "ngram_gpu")
# With no method given, only its name tells a head that needs the model's hidden states from a draft model.
_HEAD = re.compile("eagle|dflash|dspark|medusa|speculator", re.IGNORECASE)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def json_object(name: str, value: object) -> dict[str, Any]:
    """Errors leave the value out, since it may hold a secret."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise StartupError(f"{flag_of(name)} must be a JSON object: {error}") from None
    if not isinstance(parsed, dict):
        raise StartupError(f"{flag_of(name)} must be a JSON object")
    return dict(parsed)


class Translation:
    """Of one source's values. What neither vLLM nor kvrelay knows is left for the settings to refuse."""

    def __init__(self, values: dict[str, Any], *, starts_workers: bool = True) -> None:
        self.values = dict(values)
        self.without_effect: list[str] = []  # As flags. They show no value that could be a secret.
        self._negations()
        self._spellings()
        self._lists()
        self._speculation()
        self._rope()
        self._structured_outputs()
        self._request_logs()
        self._kv_offloading()
        if starts_workers:
            self._worker_counts()
        for theirs, ours in _RENAMED.items():
            if theirs in self.values:
                self._set(ours, self.values.pop(theirs), by=theirs)
        for name in [name for name in self.values if name in FLAGS]:
            self._pass_over(name, self.values.pop(name))

    def _set(self, name: str, value: object, *, by: str) -> None:
        if name in self.values:
            raise StartupError(f"give either {flag_of(by)} or {flag_of(name)}, not both")
        self.values[name] = value

    def _pass_over(self, name: str, value: object) -> None:
        flag = FLAGS[name]
        is_off = flag.arity == "none" and value is False
        is_the_model = name == "tokenizer" and value == self.values.get("model")
        if flag.refusal and not (is_off or is_the_model or str(value) in flag.harmless):
            shown = f" {value}" if flag.harmless else ""  # Only a choice is sure to be no secret.
            raise StartupError(f"{flag_of(name)}{shown} is not supported: {flag.refusal}")
        self.without_effect.append(flag_of(f"no_{name}" if is_off else name))

    def _kv_offloading(self) -> None:
        """vLLM counts it for all the ranks together, and its own swap space does nothing."""
        if (size := self.values.pop("kv_offloading_size", None)) is not None:
            try:
                self.values["swap_space"] = float(size) / int(self.values.get("tensor_parallel_size") or 1)
            except (TypeError, ValueError, ZeroDivisionError):
                raise StartupError(
                    "--kv-offloading-size and --tensor-parallel-size must be numbers above 0"
                ) from None

    def _negations(self) -> None:
        """vLLM's config files turn a switch off as `no-enable-prefix-caching: true`."""
        for negated in [name for name in self.values if name.startswith("no_")]:
            name, value = negated.removeprefix("no_"), self.values[negated]
            field, flag = Settings.model_fields.get(name), FLAGS.get(name)
            is_switch = (field and field.annotation is bool) or (flag and flag.arity == "none")
            if is_switch and isinstance(value, bool):
                del self.values[negated]
                if value:
                    self._set(name, False, by=negated)

    def _spellings(self) -> None:
        for name, value in list(self.values.items()):
            if value in VALUES_WITHOUT_EFFECT.get(name, ()):
                self.without_effect.append(f"{flag_of(name)} {value}")
                self.values[name] = Settings.model_fields[name].default
            elif str(value) in SYNONYMS.get(name, ()):
                self.values[name] = SYNONYMS[name][str(value)]
            elif name == "quantization" and value not in get_args(Settings.model_fields[name].annotation):
                raise StartupError(
                    f"--quantization {value} is not supported: weights can be rounded to fp8, int8 or int4, "
                    "and a checkpoint can be AWQ, GPTQ, FP8, MXFP4, NVFP4 or compressed-tensors"
                )
            elif name in _TOKEN_COUNTS and (count := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", str(value))):
                self.values[name] = int(Decimal(count[1]) * _MULTIPLES[count[2]])

    def _lists(self) -> None:
        names = self.values.get("served_model_name")
        if isinstance(names, list) and names:
            self.values["served_model_name"], *aliases = names
            if aliases:
                self._set("model_aliases", aliases, by="served_model_name")
        match self.values.get("allowed_origins"):
            case str(text) | [str(text)] if text.lstrip().startswith("["):
                try:
                    self.values["allowed_origins"] = json.loads(text)
                except ValueError as error:
                    raise StartupError(f"--allowed-origins is not a JSON list: {error}") from None

    def _speculation(self) -> None:
        config = json_object("speculative_config", self.values.pop("speculative_config", {}))
        shortcuts = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
        config |= {key: self.values.pop(name) for name, key in shortcuts.items() if name in self.values}
        if not config:
            return
        method, model = config.pop("method", None), config.pop("model", None)
        if not (method or model):
            raise StartupError("--speculative-config needs a method or a model")
        if not method:
            head = _HEAD.search(str(model).rstrip("/").rpartition("/")[2])
            method = "ngram" if model in _NGRAM else head[0].lower() if head else "draft_model"
        if str(method).endswith("_mtp"):  # vLLM once had a name for each family's.
            method = "mtp"
        if method not in (*_NGRAM, "draft_model", "mtp"):
            self.without_effect.append(f"--speculative-config (there is no {method!r} speculation)")
            return
        if method == "mtp" and model not in (None, self.values.get("model")):
            self.without_effect.append("--speculative-config (an MTP head must be in the model's own files)")
            return
        if method == "draft_model" and not model:
            raise StartupError("--speculative-config needs a model for the method draft_model")
        way = "ngram" if method in _NGRAM else "mtp" if method == "mtp" else model
        self._set("speculative", way, by="speculative_config")
        self.without_effect += [f"--speculative-config.{key}" for key in config]

    def _rope(self) -> None:
        rope: dict[str, Any] = {}
        if "rope_scaling" in self.values:
            rope["rope_scaling"] = json_object("rope_scaling", self.values.pop("rope_scaling"))
        if "rope_theta" in self.values:
            try:
                rope["rope_theta"] = float(self.values.pop("rope_theta"))
            except (TypeError, ValueError):
                raise StartupError("--rope-theta must be a number") from None
        if rope:
            overrides = json_object("hf_overrides", self.values.get("hf_overrides", {}))
            self.values["hf_overrides"] = overrides | rope

    def _structured_outputs(self) -> None:
        name = "structured_outputs_config"
        for key, value in json_object(name, self.values.pop(name, {})).items():
            if key == "reasoning_parser":
                self._set(key, value, by=name)
            elif key in ("backend", "disable_fallback") or not value:
                self.without_effect.append(f"{flag_of(name)}.{key}")
            else:
                raise StartupError(
                    f"{flag_of(name)}.{key} is not supported: a request's schema alone decides"
                )

    def _request_logs(self) -> None:
        for name, quiet in (("disable_log_requests", True), ("enable_log_requests", False)):
            if name in self.values and "log_level" not in self.values:
                self.values["log_level"] = "warning" if self.values.pop(name) == quiet else "info"

    def _worker_counts(self) -> None:
        """As many workers as vLLM has engines, so that they take the same GPUs."""
        if "data_parallel_size" not in self.values:
            return
        given, workers = self.values.pop("data_parallel_size"), 0
        with suppress(ValueError):
            workers = int(str(given))
        if workers < 1:
            raise StartupError(f"data-parallel-size = {given!r}: it must be a whole number, 1 or more")
        self._set("prefill_workers", workers // 2, by="data_parallel_size")
        self._set("decode_workers", workers - workers // 2, by="data_parallel_size")
