"""Work on logits around the draw, for the rows that ask for it. On a GPU none of it waits."""

import math
from collections.abc import Iterable
from itertools import islice

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvengine.plan import Chunk, Plan, Score, ScoreOptions
from kvengine.platform.device import Device
from kvengine.sampling.logits_processor import Edit
from kvrelay.types import MAX_TOP_LOGPROBS

_NEVER = -9999.0  # For a token that cannot be drawn, as in OpenAI's API. JSON has no infinity.


def upload(device: Device, values: ArrayLike) -> Tensor:
    return device.upload(torch.from_numpy(np.asarray(values)))


def edited_rows(logits: Tensor, edits: dict[int, Edit], device: Device) -> Tensor:
    """A copy of those rows, in float32: a small penalty would vanish in bfloat16."""
    rows, width = logits[upload(device, list(edits))].float(), logits.shape[1]
    places = np.concatenate([edit.token_ids + i * width for i, edit in enumerate(edits.values())])
    bias, scale, offset = upload(device, np.concatenate([edit.amounts for edit in edits.values()])).unbind(1)
    flat, on_device = rows.view(-1), upload(device, places)
    values = flat[on_device] + bias
    flat[on_device] = torch.where(values > 0, values / scale, values * scale) - offset
    return rows


class Scoring:
    """The scores that a plan asks for. A chunk's prompt scores come before its draws'."""

    def __init__(self, plan: Plan, logits: Tensor, device: Device) -> None:
        """Make it before any processor changes the logits."""
        self._wanted: list[tuple[Chunk, list[int]]] = []  # With their rows.
        # By the step's row: its place among the wanted ones, and its options.
        self._processed: dict[int, tuple[int, ScoreOptions]] = {}
        if not [chunk for chunk in plan if chunk.logprobs is not None]:
            return
        targets = [token for chunk in plan for token in chunk.scored]
        draws = len(logits) - len(targets)
        draw_rows, scored_rows = iter(range(draws)), iter(range(draws, len(logits)))
        for chunk in plan:
            own = [*islice(scored_rows, len(chunk.scored)), *islice(draw_rows, len(chunk.draws))]
            if own and chunk.logprobs is not None:
                self._wanted.append((chunk, own))
        if self._wanted:
            self._device, self._results = device, dict[str, Tensor]()
            rows = [(row, chunk.score_options) for chunk, own in self._wanted for row in own]
            self._rows = upload(device, [row for row, _ in rows])
            self._processed = {
                row: (place, own) for place, (row, own) in enumerate(rows) if own.is_processed and row < draws
            }
            self._as_logits = [place for place, (_, own) in enumerate(rows) if own.gives_logits]
            self._targets = upload(device, np.array(targets, np.int64))
            self._logits = logits[self._rows].float() if self._processed else logits[self._rows]

    def take_processed(self, rows: Iterable[int], logits: Tensor, cutoffs: Tensor) -> None:
        """The sampler has drawn the step's `rows` from those logits, and kept none below its cutoff."""
        if not (
            self._processed
            and (
                own := [(at, *self._processed[row]) for at, row in enumerate(rows) if row in self._processed]
            )
        ):
            return
        sources, places = upload(self._device, [(at, place) for at, place, _ in own]).unbind(1)
        options = np.array([(one.temperature, one.keeps_only_best) for *_, one in own], np.float32)
        values, (temperatures, is_best) = logits[sources].float(), upload(self._device, options).chunk(2, 1)
        best = values.argmax(1, keepdim=True)  # Of several that tie, a greedy draw takes only the first.
        dropped = (values < cutoffs[sources, None]).logical_or_(is_best > 0).scatter_(1, best, False)
        self._logits[places] = values.masked_fill_(dropped, -torch.inf).div_(temperatures)

    def take_drawn(self, drawn: Tensor) -> None:
        if not self._wanted:
            return
        logprobs = self._logits.log_softmax(1, dtype=torch.float32)
        if self._as_logits:
            places = upload(self._device, self._as_logits)
            logprobs[places] = self._logits[places].float()
        del self._logits  # It is large, and the next step is launched before this one is read.
        tokens = torch.cat([drawn.long(), self._targets])[self._rows]
        # Always the same count, since the order of ties depends on it.
        top = logprobs.topk(min(MAX_TOP_LOGPROBS, logprobs.shape[1]))
        results = {"own": logprobs.gather(1, tokens[:, None]), "top_ids": top.indices, "top": top.values}
        named = [chunk.score_options.logprob_token_ids for chunk, _ in self._wanted]
        if width := max(map(len, named)):
            padded = np.array([[*ids, *[0] * (width - len(ids))] for ids in named], np.int64)
            by_row = padded.repeat([len(rows) for _, rows in self._wanted], 0)
            results["named"] = logprobs.gather(1, upload(self._device, by_row))
        if any(one.scored and one.score_options.prompt_logprobs is not None for one, _ in self._wanted):
            results["likelier"] = logprobs.gt_(results["own"]).sum(1)  # In place, so it comes last.
        self._results = {name: tensor.to("cpu", non_blocking=True) for name, tensor in results.items()}

    def read(self) -> dict[str, list[Score]]:
        """Call it once the device has got past `take_drawn`."""
        if not self._wanted:
            return {}
        results = {name: tensor.tolist() for name, tensor in self._results.items()}
        per_row = enumerate(zip(results["own"], results["top_ids"], results["top"], strict=True))
        scores: dict[str, list[Score]] = {chunk.key: [] for chunk, _ in self._wanted}
        for chunk, rows in self._wanted:
            (named, for_prompt, *_), in_prompt = chunk.score_options, len(chunk.scored)
            for place, (row, ([own], ids, values)) in enumerate(islice(per_row, len(rows))):
                if for_prompt is not None and place < in_prompt:
                    rank = 1 + int(results["likelier"][row])
                    score = Score(own, ids[:for_prompt], values[:for_prompt], rank)
                elif named and place >= in_prompt:
                    score = Score(
                        own, list(named), [max(one, _NEVER) for one in results["named"][row][: len(named)]]
                    )
                else:
                    possible = [one for one in values[: chunk.logprobs] if one > -math.inf]
                    score = Score(own, ids[: len(possible)], possible)
                scores[chunk.key].append(score)
        return scores
