"""Which quantised checkpoints can be read, going by their configs. No torch."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kvrelay.errors import StartupError, explained
from kvrelay.model_config import read_overridden
from kvrelay.vocabulary import read_model_json

Config = dict[str, Any]
# A quantised matrix has a tensor with one of these names.
SCALE_NAMES = ("scales", "weight_scale", "weight_scale_inv")
MODELOPT = "hf_quant_config.json"
RUN = 32  # A group is a multiple of this many weights, unless it is NVFP4's.
MXFP4_GROUP, _NVFP4_GROUP = 32, 16


class Format(NamedTuple):
    # `scaled` is a byte for each weight, `packed` is compressed-tensors' own, and `nvfp4` is ModelOpt's.
    layout: Literal["awq", "gptq", "gptq_v2", "scaled", "packed", "mxfp4", "nvfp4"]
    kind: Literal["int4", "int8", "fp4", "fp8"]
    group: int = 0  # Inputs to a scale; 0 is all of them.
    block_rows: int = 1  # Outputs to a scale, unless the matrix has just one.
    promised: tuple[str, ...] = ()  # Tensors that the layout could do without, but this config cannot.
    fp8_activations: bool = False  # Whether its makers meant it to multiply FP8 inputs.
    excluded: str = "(?!)"  # A pattern for the modules that were left unquantised.

    def excludes(self, name: str) -> bool:
        """Of a module's `weight`, for estimates from the config alone. A loader goes by the tensors."""
        return bool(re.match(self.excluded, name.removesuffix(".weight")))


def read_format(folder: Path, overrides: Mapping[str, Any] | None = None) -> Format | None:
    """None if the weights are not quantised. ModelOpt's own file counts only where config.json is silent."""
    config = read_overridden(folder, overrides or {})
    with explained(f"cannot use the quantization_config in {folder / 'config.json'}"):
        for part in (config, config.get("text_config") or {}):
            if own := part.get("quantization_config"):
                return format_of(own)
    if not (side := read_model_json(folder / MODELOPT)):
        return None
    with explained(f"cannot use {folder / MODELOPT}"):
        return format_of(side | {"quant_method": "modelopt"})


def format_of(config: Config | None) -> Format | None:
    if not config:
        return None
    # ModelOpt once named itself by the second key.
    if not (method := config.get("quant_method") or config.get("quant_library")):
        raise StartupError(f"the quantization_config has no quant_method; supported: {', '.join(_METHODS)}")
    if method not in _METHODS:
        raise StartupError(f"the quantisation {method!r} is not supported; these are: {', '.join(_METHODS)}")
    try:
        if not (found := _METHODS[method](config)):
            return None
        if found.kind != "fp4" and found.group % RUN:
            raise ValueError(f"groups of {found.group}; they must be a multiple of {RUN}")
        return found._replace(excluded=_excluded(config.get("quantization") or config))
    except ValueError as error:
        raise StartupError(f"the quantisation {method!r} is not supported with {error}") from None


def _one_of(name: str, value: Any, *supported: Any) -> Any:
    if value not in supported:
        raise ValueError(f"{name} {value!r}, only {' or '.join(map(repr, supported))}")
    return value


def _integers(bits: Any) -> Any:
    return f"int{_one_of('bits', bits, 4, 8)}"


def _awq(config: Config) -> Format:
    _one_of("version", str(config.get("version") or config.get("format") or "gemm").lower(), "gemm")
    _one_of("bits", config.get("bits", 4), 4)
    return Format("awq", "int4", max(0, config.get("group_size", 128)))


def _gptq(config: Config) -> Format:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    _one_of("dynamic", config.get("dynamic") or None, None)  # Settings that differ between layers.
    return Format(
        _one_of("checkpoint_format", layout, "gptq", "gptq_v2"),
        _integers(config.get("bits")),
        max(0, config.get("group_size", 128)),
        promised=("g_idx",) * bool(config.get("desc_act") and not config.get("static_groups")),
    )


def _fp8(config: Config) -> Format:
    _one_of("fmt", config.get("fmt", "e4m3"), "e4m3", "float8_e4m3fn")
    _one_of("expert_dtype", config.get("expert_dtype", "fp8"), "fp8")
    rows, columns = config.get("weight_block_size") or (1, 0)
    return Format("scaled", "fp8", columns, rows, fp8_activations=True)


def _mxfp4(config: Config) -> Format:
    return Format("mxfp4", "fp4", MXFP4_GROUP)


_MODELOPT_NVFP4 = Format("nvfp4", "fp4", _NVFP4_GROUP, promised=("weight_scale_2",))
_MODELOPT_ALGORITHMS = {
    "FP8": Format("scaled", "fp8", fp8_activations=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Format("scaled", "fp8", fp8_activations=True),
    "FP8_PB_WO": Format("scaled", "fp8", 128, 128),
    "NVFP4": _MODELOPT_NVFP4,
    "W4A16_NVFP4": _MODELOPT_NVFP4,
}


def _modelopt(config: Config) -> Format | None:
    """Its own file nests the settings, and config.json does not."""
    own = config.get("quantization") or config
    if not (algorithm := own.get("quant_algo")):
        if own.get("quantized_layers") or own.get("config_groups"):
            raise ValueError("settings for its layers but no quant_algo")
        return None  # It calibrated only KV.
    found = _MODELOPT_ALGORITHMS[_one_of("quant_algo", str(algorithm).upper(), *_MODELOPT_ALGORITHMS)]
    for name in ("pre_quant_scale", "has_zero_point"):
        if own.get(name):
            raise ValueError(name)
    if found.group:
        schemes = (group.get("weights") or {} for group in (own.get("config_groups") or {}).values())
        for scheme in (own, *schemes):
            _one_of("group_size", scheme.get("group_size") or found.group, found.group)
    return found


def _excluded(config: Config) -> str:
    """An entry is a regular expression, or whole words of a name with `*` for any."""
    modules = (
        config.get("exclude_modules") or config.get("ignore") or config.get("modules_to_not_convert") or []
    )
    if not isinstance(modules, list):
        raise ValueError(f"excluded modules {modules!r}, only a list")
    patterns = ["(?!)"]
    for entry in map(str, modules):
        # The engine's names have no wrapper, and one shared expert.
        entry = re.sub(r"language_model\\?\.", "", entry).replace("shared_experts", "shared_expert")
        words = re.escape(entry).replace(r"\*", ".*")
        patterns.append(entry.removeprefix("re:") if entry.startswith("re:") else rf"(.*\.)?{words}(\.|$)")
    return "|".join(patterns)


def _compressed_tensors(config: Config) -> Format:
    layouts = "pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized"
    layout = _one_of("format", config.get("format"), *layouts)
    is_packed = layout == "pack-quantized"
    _one_of("sparsity format", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    if config.get("transform_config"):
        raise ValueError("a transform_config")
    found, groups = set(), (config.get("config_groups") or {}).values()
    for scheme in (group.get("weights") or {} for group in groups):
        if layout == "nvfp4-pack-quantized":
            for name, value in (("type", "float"), ("num_bits", 4), ("group_size", _NVFP4_GROUP)):
                _one_of(name, scheme.get(name), value)
            found.add(Format("packed", "fp4", _NVFP4_GROUP, promised=("weight_global_scale",)))
            continue
        is_float = scheme.get("type") == "float"
        bits = _one_of("num_bits", scheme.get("num_bits"), *((4, 8) if is_packed and not is_float else (8,)))
        rows, columns = scheme.get("block_structure") or (1, max(0, scheme.get("group_size") or 0))
        promised = ("weight_zero_point",) * (scheme.get("symmetric") is False)
        promised += ("weight_g_idx",) * (scheme.get("actorder") in (True, "group", "dynamic"))
        kind: Any = "fp8" if is_float else _integers(bits)
        found.add(Format("packed" if is_packed else "scaled", kind, columns, rows, promised))
    if len(found) != 1:
        raise ValueError(f"{len(found)} schemes for its weights, only one")
    inputs = {(group.get("input_activations") or {}).get("type") for group in groups}
    form = found.pop()
    return form._replace(fp8_activations=inputs == {"float"} and form.kind != "fp4")


_METHODS: dict[Any, Callable[[Config], Format | None]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "mxfp4": _mxfp4,
}
