"""Gives a checkpoint's tensors the names and shapes that `tensors` asks for. No torch."""

import re
from collections.abc import Iterator

from kvengine.models.loader.shards import Header, Headers, View
from kvengine.models.parts import Experts
from kvengine.models.shape import ModelShape
from kvrelay.errors import StartupError

_TEXT_MODEL = (
    (r"^(model\.language_model|language_model\.model)\.", "model."),
    (r"^language_model\.lm_head\.", "lm_head."),
)
# Towers for images and sound.
_LEFT_OUT = re.compile(
    r"(model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector|mm_projector)\."
)
# Qwen's names for the modules of an MTP head, and DeepSeek's, which follow `ModelShape.mtp_prefix`.
_MTP_MODULES = {
    "fc": "eh_proj.",
    "pre_fc_norm_embedding": "enorm.",
    "pre_fc_norm_hidden": "hnorm.",
    "norm": "shared_head.norm.",
    r"layers\.0": "",
}
# All of a layer's experts in one tensor. MXFP4 has blocks and scales.
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(|_bias|_blocks|_scales)")
_PARTS = {"": "weight", "_bias": "bias", "_blocks": "weight", "_scales": "weight_scale"}


def canonical(headers: Headers, shape: ModelShape, *, is_whole: bool = True) -> Headers:
    """Those of an adapter are not a whole checkpoint."""
    found: Headers = {}
    of_mtp = [(rf"^(model\.)?mtp\.{old}\.", shape.mtp_prefix + new) for old, new in _MTP_MODULES.items()]
    renames = [(re.compile(pattern), new) for pattern, new in (*_TEXT_MODEL, *of_mtp, *shape.renames)]
    for name, header in headers.items():
        if _LEFT_OUT.match(name):
            continue
        for pattern, new in renames:
            name = pattern.sub(new, name)
        if shape.experts and (stacked := _STACKED.fullmatch(name)) and len(header.shape) > 1:
            found.update(_by_expert(shape.experts, header, *stacked.groups()))
        else:
            found[name] = header
    return _without_spare_mtp_tensors(found, shape) if is_whole else found


def _without_spare_mtp_tensors(headers: Headers, shape: ModelShape) -> Headers:
    """Those of a head that is not used, and a head's copies of the embedding and the output matrix."""
    prefix, spare = shape.mtp_prefix, ["mtp.", "model.mtp."]
    if any(name.startswith(f"{prefix}eh_proj.") for name in headers):
        spare += [f"{prefix}embed_tokens.", f"{prefix}shared_head.head."] if shape.has_mtp_head else [prefix]
    elif shape.has_mtp_head and headers:
        raise StartupError(
            "--speculative mtp needs a head for multi-token prediction, and this checkpoint has none: "
            f"it holds neither mtp.fc nor {prefix}eh_proj"
        )
    return {name: header for name, header in headers.items() if not name.startswith(tuple(spare))}


def _by_expert(
    experts: Experts, header: Header, module: str, kind: str, suffix: str
) -> Iterator[tuple[str, Header]]:
    count, *sizes = header.shape
    is_transposed = experts.is_interleaved and not suffix
    rows, *rest = sizes[::-1] if is_transposed else sizes
    rest = [rest[0] * rest[1]] if len(rest) == 2 else rest
    gate, up, down = experts.projections
    if kind == "down_proj":
        halves = {down: range(rows)}
    elif experts.is_interleaved:
        halves = {gate: range(0, rows, 2), up: range(1, rows, 2)}
    else:
        halves = {gate: range(rows // 2), up: range(rows // 2, rows)}
    for expert in range(count):
        for projection, own in halves.items():
            view = header._replace(shape=(len(own), *rest), view=View(expert, is_transposed, own))
            yield f"{module}.{expert}.{projection}.{_PARTS[suffix]}", view
