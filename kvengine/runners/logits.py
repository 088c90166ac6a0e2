"""Work on logits around the draw, for the rows that ask for it. On a GPU none of it waits."""

from collections.abc import Callable
from itertools import islice

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kvengine.device import Device
from kvengine.plan import Plan, Score
from kvengine.steering import Edit
from kvrelay.types import MAX_TOP_LOGPROBS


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
    masks = {i: edit.allowed for i, edit in enumerate(edits.values()) if edit.allowed is not None}
    if masks:
        masked = upload(device, list(masks))
        rows[masked] = torch.where(upload(device, np.stack(list(masks.values()))), rows[masked], -torch.inf)
    return rows


def start_scoring(
    plan: Plan, logits: Tensor, drawn: Tensor, device: Device
) -> Callable[[], dict[str, list[Score]]]:
    """Call the result once the device has got this far. A chunk's prompt scores come before its draws'."""
    targets = [token for chunk in plan for token in chunk.scored]
    draw_rows, scored_rows = iter(range(len(drawn))), iter(range(len(drawn), len(logits)))
    wanted = {}
    for chunk in plan:
        own = [*islice(scored_rows, len(chunk.scored)), *islice(draw_rows, len(chunk.draws))]
        if own and chunk.logprobs is not None:
            wanted[chunk.key] = own, chunk.logprobs
    if not wanted:
        return dict
    rows = upload(device, [row for own, _ in wanted.values() for row in own])
    tokens = torch.cat([drawn.long(), upload(device, np.array(targets, np.int64))])[rows]
    logprobs = logits[rows].log_softmax(1, dtype=torch.float32)
    # Always the same count, since the order of ties depends on it.
    top = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
    results = [
        tensor.to("cpu", non_blocking=True)
        for tensor in (logprobs.gather(1, tokens[:, None]), top.indices, top.values)
    ]

    def read() -> dict[str, list[Score]]:
        per_row = zip(*(tensor.tolist() for tensor in results), strict=True)
        return {
            key: [
                Score(own[0], ids[:count], values[:count]) for own, ids, values in islice(per_row, len(rows))
            ]
            for key, (rows, count) in wanted.items()
        }

    return read
