"""Refuses, from its config and its tensors' headers alone, a checkpoint that cannot be served. No torch."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from kvengine.distributed.ranks import check_tp_size, ranks_of
from kvengine.models.loader.shards import ADAPTER, WHOLE, Headers
from kvengine.models.loader.tensors import EMBEDDING, HEAD, Layout, layouts
from kvengine.models.shape import ModelShape
from kvengine.quantization.formats import RUN, SCALE_NAMES, Format
from kvrelay.errors import StartupError

_FLOATS = ("F32", "F16", "BF16")
# Rotary frequencies follow from the config, and KV gets its scales as it is stored.
_NEEDLESS = (".inv_freq", ".k_scale", ".v_scale")


def parts_by_matrix(headers: Headers) -> defaultdict[str, set[str]]:
    """For each module's `weight`, the last words of its tensors, such as `qweight` and `scales`."""
    parts = defaultdict[str, set[str]](set)
    for module, _, part in (name.rpartition(".") for name in headers):
        if part != "bias":
            parts[f"{module}.weight"].add(part)
    return parts


def check_config(shape: ModelShape, tp_sizes: Iterable[int], rounding: str | None) -> None:
    """`tp_sizes` are the tensor-parallel sizes that it must run at."""
    for tp_size in tp_sizes:
        shape.check_tp_size(tp_size)
        if rounding == "int4":
            _check_expert_groups(shape, RUN, tp_size)


def check_tensors(
    folder: Path, shape: ModelShape, form: Format | None, headers: Headers, tp_sizes: Iterable[int]
) -> list[str]:
    """`headers` have their canonical names. Returns the names of those that the model has no place for."""
    if (folder / ADAPTER).exists():
        raise StartupError(
            f"{folder} has {ADAPTER}, so it is an adapter; serve its base model, with --enable-lora and "
            "--lora-modules NAME=FOLDER"
        )
    parts, wanted = parts_by_matrix(headers), dict(layouts(shape))
    coded = {name for name, found in parts.items() if form and found.intersection(SCALE_NAMES)} - {EMBEDDING}
    if form and shape.experts and (not headers or any(".experts." in name for name in coded)):
        _check_quantised_experts(shape, form, tp_sizes)
    if not headers:
        advice = "convert any .bin weights to that, or start a server without weights by --load-format dummy"
        raise StartupError(f"{folder} has no {WHOLE}; {advice}")
    if shape.tied_embeddings and parts[HEAD]:
        wanted[HEAD] = wanted[EMBEDDING]
        if not parts[EMBEDDING] and HEAD not in coded:
            del wanted[EMBEDDING]
    for name, layout in wanted.items():
        if "pre_quant_scale" in parts[name]:
            raise StartupError(f"{name} in {folder} has a pre_quant_scale, which is not supported")
        if form and name in coded:
            _check_codes(folder, headers, name, layout, form, parts[name])
        elif not form and parts[name].intersection(SCALE_NAMES) and not _is_float(headers, name):
            raise StartupError(f"{name} in {folder} is quantised, but config.json has no quantization_config")
        else:
            _check_tensor(folder, headers, name, _FLOATS, layout.shape)
    used = {
        *wanted,
        *(name.removesuffix("weight") + part for name in coded for part in parts[name]),
    }
    return sorted(name for name in headers.keys() - used if not name.endswith(_NEEDLESS))


def _is_float(headers: Headers, name: str) -> bool:
    return name in headers and headers[name].dtype in _FLOATS


def _check_tensor(
    folder: Path, headers: Headers, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None
) -> None:
    if not (header := headers.get(name)):
        raise StartupError(f"{folder} has no {name}, which the config calls for")
    where = f"{name} in {folder / header.file}"
    if header.dtype not in dtypes:
        raise StartupError(f"{where} is {header.dtype}; supported: {', '.join(dtypes)}")
    if shape and header.shape != shape:
        raise StartupError(f"{where} has shape {header.shape}; the config says {shape}")


def _check_codes(
    folder: Path, headers: Headers, name: str, layout: Layout, form: Format, parts: set[str]
) -> None:
    module, (outputs, inputs) = name.removesuffix("weight"), layout.shape
    if form.kind == "fp4":
        _check_fp4(folder, headers, module, layout, form)
        return
    per_word = 8 if form.kind == "int4" else 4
    codes, dtype, shape = {
        "awq": ("qweight", "I32", (inputs, -(-outputs // per_word))),
        "gptq": ("qweight", "I32", (-(-inputs // per_word), outputs)),
        "packed": ("weight_packed", "I32", (outputs, -(-inputs // per_word))),
        "scaled": ("weight", "F8_E4M3" if form.kind == "fp8" else "I8", (outputs, inputs)),
    }[form.layout.removesuffix("_v2")]
    _check_tensor(folder, headers, module + codes, (dtype,), shape)
    for part in (*form.promised, *("qzeros",) * (codes == "qweight")):
        if part not in parts:
            raise StartupError(f"{folder} has no {module}{part}, which the config calls for")
    scales = module + next(part for part in SCALE_NAMES if part in parts)
    if "F" not in (dtype := headers[scales].dtype):
        raise StartupError(f"{scales} in {folder} is {dtype}, not a float")


def _check_fp4(folder: Path, headers: Headers, module: str, layout: Layout, form: Format) -> None:
    (outputs, inputs), codes = layout.shape, "weight_packed" if form.layout == "packed" else "weight"
    _check_tensor(folder, headers, module + codes, ("U8",), (outputs, -(-inputs // 2)))
    dtype = "U8" if form.layout == "mxfp4" else "F8_E4M3"
    _check_tensor(folder, headers, module + "weight_scale", (dtype,), (outputs, -(-inputs // form.group)))
    for name in (module + part for part in form.promised):
        _check_tensor(folder, headers, name, _FLOATS)
        if (count := math.prod(headers[name].shape)) != 1:
            raise StartupError(f"{name} in {folder} has {count} values; it must have one")


def _check_quantised_experts(shape: ModelShape, form: Format, tp_sizes: Iterable[int]) -> None:
    """A layer's experts share their kernel, which takes each one's columns in order and in whole groups."""
    if 0 < form.group < shape.hidden_size and any(name.endswith("g_idx") for name in form.promised):
        raise StartupError("quantised experts are not supported with activation order (desc_act)")
    for tp_size in tp_sizes:
        _check_expert_groups(shape, form.group, tp_size)


def _check_expert_groups(shape: ModelShape, group: int, tp_size: int) -> None:
    if not (group and (experts := shape.experts) and experts.layers):
        return
    down = layouts(shape)[f"model.layers.{experts.layers[0]}.{experts.names(0)[2]}.weight"]

    def is_regular(columns: range) -> bool:
        """Whether only its last group is shorter than the first, as `in_groups` needs to keep the order."""
        first = group - columns.start % group
        return first == group or len(columns) <= first or (first % RUN == 0 and len(columns) <= 2 * first)

    usable = [one for one in shape.tp_sizes if all(is_regular(down.span(rank)) for rank in ranks_of(one))]
    check_tp_size(tp_size, usable, f"cuts the experts' quantised groups of {group}")
