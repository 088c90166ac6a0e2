"""Convolutions and the delta rule, a token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kvengine.backends.state_pool import StatePool
from kvengine.batch import Batch, StateSpan
from kvengine.models.parts import STATE_COLUMNS, GatedDeltaNet, Recurrent
from kvengine.models.spec import CacheGroup
from kvengine.plan import NO_SLOT
from kvengine.platform.device import CPU

# Takes `[head, value]` and a row's number. Gives the next state, and that row's output.
_Rule = Callable[[Tensor, int], tuple[Tensor, Tensor]]


class TorchRecurrentCache(StatePool):
    def __init__(self, group: CacheGroup[Recurrent], slots: int) -> None:
        super().__init__(group, slots, CPU)

    def begin_step(self, batch: Batch) -> None:
        self._batch, self._rules = batch, list[tuple[Tensor, _Rule]]()

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        mixer = self.mixer

        def rule(tail: Tensor, row: int) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([tail, x[row].view(mixer.heads, -1)], 1)
            by_tap = inputs.view(mixer.heads, mixer.taps, -1).transpose(0, 1).flatten(1)
            return inputs[:, mixer.channels :], (by_tap * taps[:-1]).sum(0) + taps[-1]

        out = self._run_step(self.states[:, layer, :, : mixer.tail_size], rule)
        return functional.silu(out) if isinstance(mixer, GatedDeltaNet) else out

    def delta_rule(self, layer: int, qkv: Tensor, gates: Tensor, rates: Tensor) -> Tensor:
        mixer = self.mixer
        assert isinstance(mixer, GatedDeltaNet)
        shape = mixer.heads, mixer.group, mixer.value_size // STATE_COLUMNS

        def rule(flat: Tensor, row: int) -> tuple[Tensor, Tensor]:
            *directions, value = (
                qkv[row].view(mixer.heads, -1).tensor_split([mixer.key_size, 2 * mixer.key_size], 1)
            )
            query, key = (
                (one / (one.square().sum(1, True) + 1e-6).sqrt())[:, None, None, None] for one in directions
            )
            write, decay = gates[row].chunk(2)
            kept = (-rates[0] * functional.softplus(decay + rates[1])).exp().view(*shape[:2], 1, 1, 1)
            state = flat.reshape(*shape, mixer.key_size, STATE_COLUMNS) * kept
            change = (value.reshape(*shape, 1, -1) - key @ state) * write.sigmoid().view(kept.shape)
            state = state + key.mT @ change
            return state.flatten(1), (query @ state).flatten() / mixer.key_size**0.5

        return self._run_step(self.states[:, layer, :, mixer.tail_size :], rule)

    def accept_drafts(self, spans: Tensor) -> None:
        for span in map(StateSpan._make, spans.tolist()):
            for states, rule in self._rules:
                for row in self._batch.draft_rows[span.first_row :][: span.count]:
                    states[span.target] = rule(states[span.target], row)[0]

    def _run_step(self, states: Tensor, rule: _Rule) -> Tensor:
        self._rules.append((states, rule))
        outputs = []
        for span in map(StateSpan._make, self._batch.state_spans.tolist()):
            state = torch.zeros_like(states[0]) if span.source == NO_SLOT else states[span.source].clone()
            for row in range(span.first_row, span.first_row + span.count):
                state, out = rule(state, row)
                outputs.append(out)
                if row + 1 == span.first_row + span.known:
                    states[span.target] = state
                for at, slot in (span[-4:-2], span[-2:]):
                    if at == self._batch.positions[row] + 1:
                        states[slot] = state
        return torch.stack(outputs)
