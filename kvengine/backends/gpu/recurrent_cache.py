"""The pool of recurrent state on a GPU."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvengine.backends.gpu import recurrent
from kvengine.backends.gpu.launch import launch
from kvengine.backends.state_pool import StatePool
from kvengine.models.parts import STATE_COLUMNS, GatedDeltaNet, Recurrent
from kvengine.models.spec import CacheGroup
from kvengine.platform.device import Device


class RecurrentCache(StatePool):
    def __init__(
        self, group: CacheGroup[Recurrent], dtype: torch.dtype, slots: int, drafts: int, device: Device
    ) -> None:
        super().__init__(group, slots, device)
        self._saved, mixer = self.draft_inputs(drafts, dtype), group.mixer
        self._no_positions = self.states.new_zeros(drafts, dtype=torch.int32)
        self._sizes = {
            "LAYERS": group.layers,
            "HEADS": mixer.heads,
            "SIZE": mixer.channels,
            "STATE": mixer.head_size,
        }
        self._rates: dict[int, Tensor] = {}

    def begin_step(self, positions: Tensor, spans: Tensor, draft_rows: Tensor) -> None:
        self._where, self._draft_rows, self._results = (positions, spans), draft_rows, dict[str, Tensor]()

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        """The next layer overwrites the result."""
        self._save(0, layer, x)
        out = self._result("convolve", x, x.shape[1])
        self._convolve(x[None], taps, self._where, out, layer)
        return out

    def delta_rule(self, layer: int, qkv: Tensor, gates: Tensor, rates: Tensor) -> Tensor:
        """Likewise."""
        mixer: Any = self.mixer
        self._rates[layer], out = rates, self._result("delta_rule", qkv, rates.shape[1] * mixer.value_size)
        self._save(1, layer, qkv)
        self._save(2, layer, gates)
        self._delta_rule(qkv[None], gates[None], rates, self._where, out, layer)
        return out

    def accept_drafts(self, spans: Tensor) -> None:
        where, saved = (self._no_positions, spans), self._saved
        self._convolve(saved[0], None, where, None, 0)
        if self._rates:  # With an output, so that it is the very code that decodes.
            rates = torch.stack([self._rates[layer] for layer in range(len(self._rates))])
            self._delta_rule(saved[1], saved[2], rates, where, torch.empty_like(saved[1][0]), 0)

    def _result(self, operation: str, like: Tensor, width: int) -> Tensor:
        if operation not in self._results:  # Zeros keep a graph's padding tokens alike.
            self._results[operation] = like.new_zeros(len(like), width)
        return self._results[operation]

    def _save(self, kind: int, layer: int, x: Tensor) -> None:
        if count := len(self._draft_rows):
            torch.index_select(x, 0, self._draft_rows, out=self._saved[kind][layer, :count])

    def _convolve(
        self,
        x: Tensor,
        taps: Tensor | None,
        where: tuple[Tensor, Tensor],
        out: Tensor | None,
        first_layer: int,
    ) -> None:
        mixer = self.mixer
        launch(
            recurrent.convolve, (len(where[1]), cdiv(x.shape[2], recurrent.CHANNELS.value), len(x)),
            x, taps, *where, self.states, out, first_layer, x.stride(0), **self._sizes, TAPS=mixer.taps,
            PADDED_TAPS=next_power_of_2(mixer.taps - 1), SILU=isinstance(mixer, GatedDeltaNet),
        )  # fmt: skip

    def _delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        rates: Tensor,
        where: tuple[Tensor, Tensor],
        out: Tensor,
        first_layer: int,
    ) -> None:
        mixer: Any = self.mixer
        runs = mixer.heads * mixer.group * mixer.value_size // STATE_COLUMNS
        launch(
            recurrent.delta_rule, (runs, len(where[1]), len(qkv)),
            qkv, gates, rates, *where, self.states, out, first_layer, qkv.stride(0), gates.stride(0),
            **self._sizes, TAIL=mixer.tail_size, GROUP=mixer.group, KEY_SIZE=mixer.key_size,
            PADDED_KEY_SIZE=next_power_of_2(mixer.key_size), num_warps=1,
        )  # fmt: skip
