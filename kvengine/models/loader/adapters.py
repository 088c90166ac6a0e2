"""Reads a LoRA adapter as PEFT saves it, and refuses one that would not give PEFT's results."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import safe_open

from kvengine.models.loader.lora_factors import DOWN, GATE_UP, Factors, are_swapped, by_expert, stack_sizes
from kvengine.models.loader.lora_targets import AdapterLimits, targets
from kvengine.models.loader.names import canonical
from kvengine.models.loader.shards import ADAPTER, Header, Shards
from kvengine.models.loader.tensors import EMBEDDING, PER_LAYER_EMBEDDING
from kvengine.models.parts import Experts
from kvengine.models.shape import ModelShape
from kvengine.quantization.matrices import is_finite
from kvrelay.errors import StartupError, explained
from kvrelay.files import read_text

WEIGHTS, _PICKLE, _TOKENIZER = "adapter_model.safetensors", "adapter_model.bin", "tokenizer.json"
FILES = ADAPTER, WEIGHTS, _TOKENIZER
_FLOATS = {"F32", "F16", "BF16"}
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
# With an embedding among the targets, PEFT also saves the base model's own.
_COPY = re.compile(r"(?:base_model\.model\.)?(.*(?:embed_tokens|lm_head))(?:\.base_layer)?\.weight")
# PEFT wraps a layer's experts once for each of their two tensors, and leaves the tensor's name out.
_STACK = re.compile(r"(.*\.experts)(?:\.base_layer)?\.weight")
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules, as for new tokens",
    "trainable_token_indices": "trained tokens",
    "lora_bias": "a bias",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "ensure_weight_tying": "tied adapters",
}
# PEFT switches each other variant on by such a key. These matter only in training, or are handled.
_VARIANT, _HARMLESS = (
    re.compile(r"use_.*|.*_config"),
    ("use_rslora", "eva_config", "loftq_config", "megatron_config"),
)
# The others, such as PiSSA, change the base model too.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")

Packed = TypeVar("Packed")


class _Module(NamedTuple):
    a: Header
    b: Header
    rank: int  # As `AdapterLimits` counts it.
    scale: float


class AdapterFiles:
    """Making it checks the config and the tensors' headers."""

    def __init__(self, folder: Path, base: Path, shape: ModelShape, limits: AdapterLimits) -> None:
        self._folder, self._config, self._base, self._shape = folder, _read_config(folder), base, shape
        self._copies: dict[str, Header] = {}
        self._is_swapped = False
        if not (folder / WEIGHTS).is_file():
            if (folder / _PICKLE).exists():
                raise StartupError(
                    f"{folder / _PICKLE} is a pickle, which can run code; save it as {WEIGHTS}"
                )
            raise StartupError(f"{folder} has no {WEIGHTS}; no other format is read")
        if new := _added_tokens(folder) - _added_tokens(base):
            raise StartupError(
                f"{folder} adds tokens, such as {min(new)[1]!r}, and new tokens are not supported"
            )
        self._modules = dict(self._find_modules(shape))
        if not self._modules:
            raise StartupError(f"{folder / WEIGHTS} changes no module of the language model")
        if not limits.covers_experts and any(".experts." in name for name in self._modules):
            raise StartupError(
                f"{folder} changes routed experts, which needs --enable-moe-lora on the workers"
            )
        self.rank, widest = max((one.rank, name) for name, one in self._modules.items())
        if self.rank > limits.max_rank:
            halved = f" for each half of {GATE_UP}" * widest.endswith(GATE_UP)
            raise StartupError(
                f"{folder} has rank {self.rank}{halved}, above --max-lora-rank {limits.max_rank}"
            )

    @property
    def base_name(self) -> str:
        return str(self._config.get("base_model_name_or_path") or "")

    def check_copies(self) -> None:
        """PEFT would load them, so any that it has of the embeddings must be the base model's own."""
        shards = Shards(self._base)
        own = canonical(shards.headers(shards.names(None)), self._shape) if self._copies else {}
        for name, copy in self._copies.items():
            original = own.get(name) or (own.get(EMBEDDING) if self._shape.tied_embeddings else None)
            if not original or original.dtype not in _FLOATS:  # Dummy or quantised weights cannot tell.
                continue
            with (
                explained(f"cannot read {self._folder / WEIGHTS}"),
                safe_open(self._folder / WEIGHTS, "pt") as theirs,
                safe_open(self._base / original.file, "pt") as ours,
            ):
                runs = zip(
                    theirs.get_tensor(copy.name).split(1024),
                    ours.get_tensor(original.name).split(1024),
                    strict=True,
                )
                # It may have been saved in another format.
                if not all(torch.allclose(a.float(), b.float(), 2**-7, 1e-6) for a, b in runs):
                    raise StartupError(
                        f"{self._folder / WEIGHTS} has its own {name}, which is not this model's: it is for "
                        "another base model, or has trained or new tokens, which are not supported"
                    )

    def read(self, pack: Callable[[Iterable[tuple[str, Factors]]], Packed]) -> tuple[str, Packed]:
        """Also gives its id: a hash of these very values, whatever happens to the files meanwhile.

        `pack` gets them as they are read, so that no more than a layer's are in memory beside its result.
        """
        path, experts, digest = self._folder / WEIGHTS, self._shape.experts, hashlib.sha256()

        def factors_of(file: Any, name: str) -> Factors:
            headers, scale = self._modules[name][:2], self._modules[name].scale
            a, b = both = [file.get_tensor(one.name) for one in headers]
            digest.update(f"{name} {scale!r} {a.dtype} {b.dtype} {[*a.shape, *b.shape]}".encode())
            for header, tensor in zip(headers, both, strict=True):
                if tensor.shape != header.shape:
                    raise StartupError(f"{path} changed while it was being read")
                if not is_finite(tensor):
                    raise StartupError(f"{header.name} in {path} holds NaN or infinity")
                digest.update(tensor.view(torch.uint8).numpy().data)
            return Factors(a, b, scale)

        def every(file: Any) -> Iterator[tuple[str, Factors]]:
            for _, names in groupby(sorted(self._modules), lambda name: name.partition(".experts.")[0]):
                own = {name: factors_of(file, name) for name in names}
                yield from by_expert(own, experts, is_swapped=self._is_swapped) if experts else own.items()

        digest.update(b"swapped" * self._is_swapped)
        with explained(f"cannot use {path}"), safe_open(path, "pt", backend="pread") as file:
            packed = pack(every(file))
        return digest.hexdigest()[:32], packed

    def _find_modules(self, shape: ModelShape) -> Iterator[tuple[str, _Module]]:
        path, allowed = self._folder / WEIGHTS, targets(shape, with_experts=True)
        pairs: dict[str, dict[str, Header]] = {"A": {}, "B": {}, "copy": {}}
        for name, header in Shards(self._folder).headers_in(WEIGHTS).items():
            if factor := _FACTOR.fullmatch(name):
                pairs[factor[3]][f"{factor[1]}.weight"] = header
            elif copy := _COPY.fullmatch(name):
                pairs["copy"][f"{copy[1]}.weight"] = header
            else:
                raise StartupError(f"{path} holds {name}, and only lora_A and lora_B are supported")
        if unpaired := pairs["A"].keys() ^ pairs["B"].keys():
            raise StartupError(f"{path} has only one of lora_A and lora_B for {min(unpaired)}")
        every_a, every_b, copies = (canonical(headers, shape, is_whole=False) for headers in pairs.values())
        self._copies = {name: header for name, header in copies.items() if name in allowed}
        for name, header in self._copies.items():
            if header.shape[:1] != allowed[name].shape[:1]:
                sizes = f"{header.shape[0]} tokens, and the model has {shape.vocab_size}"
                raise StartupError(f"{path} is for {sizes}; new tokens are not supported")
        stacks = []
        for saved_name, a in every_a.items():
            b, experts = every_b[saved_name], shape.experts
            # transformers 5 calls it so, whatever the checkpoint does.
            name = saved_name.replace(".mlp.", f".{experts.module}.") if experts else saved_name
            stack = _STACK.fullmatch(name)
            if experts and stack and f"{stack[1]}.0.{experts.projections[0]}.weight" in allowed:
                stacks.append((stack[1], a, b))
                continue
            module = name.removesuffix(".weight")
            if name not in allowed:
                raise StartupError(f"{path} is for another base model: this one has no matrix {module}")
            outputs, inputs = allowed[name].shape[:: -1 if name in (EMBEDDING, PER_LAYER_EMBEDDING) else 1]
            rank, target = self._rank(module, a, b, inputs, outputs), _FACTOR.sub(r"\1", a.name)
            yield name, _Module(a, b, rank, self._scale(target, "weight", rank))
        if shape.experts:
            yield from self._find_stacks(stacks, shape.experts)

    def _find_stacks(
        self, stacks: list[tuple[str, Header, Header]], experts: Experts
    ) -> Iterator[tuple[str, _Module]]:
        """Only its shape tells which of a layer's two each is."""
        hidden, saved = self._shape.hidden_size, [(*a.shape[1:], *b.shape[:1]) for _, a, b in stacks]
        with explained(f"cannot use {self._folder / ADAPTER}"):
            self._is_swapped = are_swapped(saved, experts, hidden, self._config.get("peft_version"))
        right = {
            name: one[:: -1 if self._is_swapped else 1] for name, one in stack_sizes(experts, hidden).items()
        }
        for (module, a, b), sizes in zip(stacks, saved, strict=True):
            product = DOWN if sizes == right[DOWN] else GATE_UP
            rank = self._rank(module, a, b, right[product][0], right[product][1], count=experts.total)
            scale = self._scale(_FACTOR.sub(r"\1", a.name).removesuffix(".base_layer"), product, rank)
            yield f"{module}.{product}", _Module(a, b, rank if product == DOWN else -(-rank // 2), scale)

    def _rank(self, module: str, a: Header, b: Header, inputs: int, outputs: int, *, count: int = 1) -> int:
        """That of its tensors, so `rank_pattern` need not be read. They are for `count` matrices."""
        path, rank = self._folder / WEIGHTS, a.shape[0] // count if a.shape else 0
        if not rank or (a.shape, b.shape) != ((count * rank, inputs), (outputs, count * rank)):
            sizes = f"{count} experts, " * (count > 1) + f"{inputs} inputs and {outputs} outputs"
            raise StartupError(
                f"{path} is for another base model: its A and B for {module} are {a.shape} and {b.shape}, "
                f"and this model's has {sizes}"
            )
        if {a.dtype, b.dtype} - _FLOATS:
            raise StartupError(f"{module} in {path} is not in F32, F16 or BF16")
        return rank

    def _scale(self, module: str, tensor: str, rank: int) -> float:
        """PEFT matches a pattern with what was targeted: the module, or else that tensor of it."""
        config, parameter = self._config, f"{module}.{tensor}"
        with explained(
            f"cannot use lora_alpha, alpha_pattern or target_parameters in {self._folder / ADAPTER}"
        ):
            is_named = any(
                f".{parameter}".endswith(f".{one}") for one in config.get("target_parameters") or ()
            )
            target = parameter if is_named or tensor != "weight" else module
            patterns = (config.get("alpha_pattern") or {}).items()
            matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", target))
            if not math.isfinite(alpha := float(next(matching, config.get("lora_alpha", 8)))):
                raise ValueError("it must be a number")
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _read_config(folder: Path) -> dict[str, Any]:
    if not (path := folder / ADAPTER).is_file():
        raise StartupError(f"{folder} has no {ADAPTER}")
    with explained(f"cannot read {path}"):
        config: dict[str, Any] = {**json.loads(read_text(path))}
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise StartupError(f"{path} has the peft_type {kind}, and only LORA is supported")
    for key, value in config.items():
        if value and (key in _UNSUPPORTED or (_VARIANT.fullmatch(key) and key not in _HARMLESS)):
            raise StartupError(f"{path} sets {key}: {_UNSUPPORTED.get(key, 'that variant')} cannot be served")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise StartupError(
            f"{path} has init_lora_weights {start!r}, which changes the base model; save it with PEFT's "
            "path_initial_model_for_weight_conversion"
        )
    return config


def _added_tokens(folder: Path) -> set[tuple[int, str]]:
    """Only that list is parsed, since a whole vocabulary would hold the interpreter from the steps."""
    if not (path := folder / _TOKENIZER).is_file():
        return set()
    with explained(f"cannot read {path}"):
        found = re.search(r'"added_tokens"\s*:\s*', text := read_text(path))
        tokens = json.JSONDecoder().raw_decode(text, found.end())[0] if found else []
        return {(one["id"], one["content"]) for one in tokens}
