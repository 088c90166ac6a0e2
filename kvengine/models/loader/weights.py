"""Where a rank's part of a model's tensors comes from: safetensors files, or a seeded generator."""

import logging
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash

from kvengine.distributed.ranks import SOLE, Rank
from kvengine.models.architectures import MLP
from kvengine.models.loader.checks import check_config, check_tensors, parts_by_matrix
from kvengine.models.loader.names import canonical
from kvengine.models.loader.pinned import PinnedFolder
from kvengine.models.loader.shards import Headers
from kvengine.models.loader.tensors import EMBEDDING, HEAD, PER_LAYER_EMBEDDING, layouts
from kvengine.models.spec import DTYPES, ModelSpec, spec_of
from kvengine.quantization.formats import SCALE_NAMES, Format
from kvengine.quantization.matrices import (
    RUN,
    Kind,
    Weight,
    bytes_per_weight,
    in_groups,
    is_finite,
    quantise,
    stacked,
)
from kvengine.quantization.unpacking import unpack
from kvrelay.errors import StartupError, explained
from kvrelay.settings import Settings

log = logging.getLogger(__name__)

_DIGESTS = 1 << 63


class Destination(NamedTuple):
    device: torch.device = torch.device("cpu")
    rank: Rank = SOLE
    quantization: Kind | None = None


class Weights(ABC):
    dtype: torch.dtype  # Of what is not quantised.
    refuses_non_finite = False  # As a training run that has diverged leaves them.

    def __init__(self, spec: ModelSpec, destination: Destination) -> None:
        self.spec = spec
        self.kind, self.suits_fp8_activations = destination.quantization, destination.quantization == "fp8"
        self._layouts, (self._device, self._rank, self._quantization) = layouts(spec), destination
        outer_mlps = (f"model.layers.{index}.{MLP[2]}.weight" for index in (0, spec.layers - 1))
        self._delicate = {EMBEDDING, HEAD, PER_LAYER_EMBEDDING, *outer_mlps}

    @abstractmethod
    def read(self, name: str, *, as_saved: bool = False) -> torch.Tensor:
        """This rank's part. Unless `as_saved`, it is cast to any `--dtype`."""

    def has(self, name: str) -> bool:
        return name in self._layouts

    @abstractmethod
    def _whole(self, name: str) -> torch.Tensor:
        """All the ranks' parts."""

    @abstractmethod
    def fingerprint(self, collect: Callable[[int], list[int]]) -> str:
        """Identifies the values that all the ranks have read, whatever their number.

        `collect` takes this rank's part of it, and gives every rank's.
        """

    def matrix(self, *names: str) -> Weight:
        """Several make one, with the outputs of all."""
        parts = [self._matrix(name) for name in names]
        with explained(f"cannot use {' with '.join(names)}"):
            return stacked(parts) if len(parts) > 1 else parts[0]

    def bytes_per_value(self, name: str) -> float:
        kind = self._rounded_to(name)
        return bytes_per_weight(kind, RUN * (kind == "int4")) if kind else self.dtype.itemsize

    def _matrix(self, name: str) -> Weight:
        own, kind, layout = self.read(name), self._rounded_to(name), self._layouts[name]
        if not kind:
            return own
        if own.shape[1] == layout.shape[1]:
            return quantise(own.to(self._device), kind)
        # Whole rows are rounded, so that every TP size has the same weights.
        whole, span = quantise(self._whole(name).to(self._device), kind), layout.span(self._rank)
        columns = torch.arange(span.start, span.stop, device=self._device)
        return in_groups(kind, whole.codes[:, columns], whole.scales, whole.zeros, columns // whole.group)

    def is_projection(self, name: str) -> bool:
        """Of a mixer, an MLP or an expert. These are what a quantised checkpoint has as codes."""
        return self._layouts[name].is_projection

    def _rounded_to(self, name: str) -> Kind | None:
        """Logits, the choice of experts, and the first and last MLPs' outputs suffer most from rounding."""
        if not (self._quantization and (name in self._delicate or self.is_projection(name))):
            return None
        return "int8" if name in self._delicate else self._quantization


class Checkpoint(Weights):
    def __init__(
        self,
        files: PinnedFolder,
        headers: Headers,
        spec: ModelSpec,
        dtype: torch.dtype | None,
        destination: Destination,
        form: Format | None,
    ) -> None:
        """With no `dtype`, every tensor keeps the format that it was saved in."""
        self._files, self._cast, self._form, self._digest = files, dtype, form, 0
        self._headers, self._modules = headers, parts_by_matrix(headers)
        # As in transformers: either of a tied pair stands for both, and two that differ are not tied.
        self._embedding = EMBEDDING if EMBEDDING in headers else HEAD
        if spec.tied_embeddings and self._modules[HEAD] and self._head_differs():
            spec = replace(spec, tied_embeddings=False)
        super().__init__(spec, destination)
        if form:
            self.kind, self.suits_fp8_activations = form.kind, form.fp8_activations
        typical = EMBEDDING if form else f"model.layers.{spec.cached_layers[0][0]}.self_attn.o_proj.weight"
        self.dtype = dtype or self._load(typical, mapped=True).dtype

    def read(self, name: str, *, as_saved: bool = False) -> torch.Tensor:
        layout = self._layouts[name]
        span = layout.span(self._rank)
        if layout.sections:
            tensor = self._load(name, mapped=True)[layout.rows_by_unit()[span.start : span.stop]]
        elif len(span) == layout.shape[layout.axis]:
            tensor = self._load(name)
        else:
            tensor = self._load(name, mapped=True).narrow_copy(layout.axis, span.start, len(span))
        if self._rank.holds_original(layout.units):
            units = self._rank.part(layout.units)
            edges = map(layout.edge, range(units.start, units.stop + 1))
            pieces = tensor.split_with_sizes([end - start for start, end in pairwise(edges)], layout.axis)
            for unit, piece in zip(units, pieces, strict=True):
                self._add_to_digest(f"{name} {unit}", piece)
        tensor = tensor if as_saved else tensor.to(self._cast or tensor.dtype)
        if self.refuses_non_finite and not is_finite(tensor):
            raise StartupError(f"{name} in {self._files.path} has NaN or infinite values")
        return tensor

    def fingerprint(self, collect: Callable[[int], list[int]]) -> str:
        total = sum(collect(self._digest % _DIGESTS))
        self._files.check_all()  # Every rank has finished, so this covers the others' reads too.
        return f"{total % _DIGESTS:016x}"

    def bytes_per_value(self, name: str) -> float:
        form = self._form_of(name)
        return bytes_per_weight(form.kind, form.group) if form else super().bytes_per_value(name)

    def _whole(self, name: str) -> torch.Tensor:
        return self._load(name).to(self._cast)

    def _form_of(self, name: str) -> Format | None:
        """A quantised checkpoint leaves some matrices as they were."""
        is_coded = name != EMBEDDING and self._modules[name].intersection(SCALE_NAMES)
        return self._form if is_coded else None

    def _matrix(self, name: str) -> Weight:
        if not (form := self._form_of(name)):
            return super()._matrix(name)

        def load(part: str) -> torch.Tensor:
            tensor = self._load(full_name := name.removesuffix("weight") + part)
            if not self._rank.number:  # Every rank reads all of it.
                self._add_to_digest(full_name, tensor)
            return tensor.to(self._device)

        layout = self._layouts[name]
        rows, columns = layout.own(self._rank)
        with explained(f"cannot read {name} from {self._files.path}"):
            codes, scales, zeros, groups = unpack(form, layout.shape, self._modules[name], load)
        return in_groups(form.kind, codes[rows, columns], scales[rows], zeros[rows], groups[columns])

    def _head_differs(self) -> bool:
        if self._form_of(HEAD):
            return True
        head, embedding = (torch.split(self._load(name, mapped=True), 1024) for name in (HEAD, EMBEDDING))
        return not all(torch.equal(a.float(), b.float()) for a, b in zip(head, embedding, strict=True))

    def _load(self, name: str, *, mapped: bool = False) -> torch.Tensor:
        return self._files.load(self._headers[self._embedding if name == EMBEDDING else name], mapped=mapped)

    def _add_to_digest(self, name: str, values: torch.Tensor) -> None:
        if name.startswith(self.spec.mtp_prefix):  # An MTP head changes no token.
            return
        data = values.flatten().view(torch.uint8).numpy().data
        self._digest += xxhash.xxh3_64_intdigest(data, zlib.crc32(name.encode()))


class DummyWeights(Weights):
    """Random values that depend only on a tensor's name and shape, so that all workers agree."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, destination: Destination) -> None:
        super().__init__(spec, destination)
        self.dtype = dtype

    def read(self, name: str, *, as_saved: bool = False) -> torch.Tensor:
        whole, span = self._whole(name), (layout := self._layouts[name]).span(self._rank)
        return whole if self._rank.tp_size == 1 else whole.narrow_copy(layout.axis, span.start, len(span))

    def _whole(self, name: str) -> torch.Tensor:
        layout = self._layouts[name]
        if name.endswith(("norm.weight", "layer_scalar")):
            return torch.ones(layout.shape, dtype=self.dtype)
        if name.endswith("correction_bias"):  # A trained one spreads tokens evenly.
            return torch.zeros(layout.shape, dtype=self.dtype)
        bound = (3 / layout.shape[-1]) ** 0.5  # Keeps the variance of activations level.
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        whole = torch.empty(layout.shape, dtype=self.dtype, device=self._device)
        return whole.uniform_(-bound, bound, generator=generator)

    def fingerprint(self, collect: Callable[[int], list[int]]) -> str:
        return f"dummy on {self._device.type}"  # Each kind of device has its own generator.


def open_weights(settings: Settings, folder: Path, destination: Destination) -> Weights:
    """Their `spec` comes from the same files as their tensors."""
    files = PinnedFolder(folder, settings.hf_overrides)
    dtype, tp_sizes = DTYPES.get(settings.dtype), [destination.rank.tp_size]
    with explained(f"cannot use {folder / 'config.json'}"):
        spec = spec_of(config := files.config, with_mtp_head=settings.loads_mtp_head)
    if settings.load_format == "dummy":
        check_config(spec, tp_sizes, settings.rounding)
        return DummyWeights(spec, dtype or config.dtype or torch.float32, destination)
    if form := files.read_format():
        destination = destination._replace(quantization=None)
    check_config(spec, tp_sizes, destination.quantization)
    unused = check_tensors(folder, spec, form, headers := canonical(files.headers, spec), tp_sizes)
    if unused and not destination.rank.number:
        log.warning(
            "the config has no place for %d tensor(s), such as %s; transformers leaves them out too",
            len(unused),
            unused[0],
        )
    return Checkpoint(files, headers, spec, dtype, destination, form)
