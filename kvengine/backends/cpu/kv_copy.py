"""Copies KV between the pages of `kv_pages` and wire order."""

from typing import Any

from kvengine.backends.cpu.emit import LANES
from kvengine.backends.cpu.jit import helper
from kvengine.backends.cpu.kv_pages import key_index, value_index
from kvengine.backends.cpu.simd import (
    address,
    at,
    columns_from_panel,
    columns_into_panel,
    prefetch,
    rows_from_panel,
    rows_into_panel,
)


@helper
def _copy_page(
    keys: Any, values: Any, key: Any, value: Any, size: int, stride: int, ahead: Any, into_pool: bool
) -> None:
    for dim in range(0, size, LANES):
        for row in range(LANES):
            line = 2 * (dim + row) * LANES
            prefetch(at(ahead, line))
            prefetch(at(value if row % 2 else key, LANES * stride + (line >> 6 << 5)))
        if into_pool:
            columns_into_panel(at(keys, dim * LANES), at(key, dim), stride)
            rows_into_panel(at(values, dim * LANES), at(value, dim), stride)
        else:
            columns_from_panel(at(keys, dim * LANES), at(key, dim), stride)
            rows_from_panel(at(values, dim * LANES), at(value, dim), stride)


@helper
def _copy_token(
    keys: Any, values: Any, key: Any, value: Any, size: int, place: int, slots: Any, into_pool: bool
) -> None:
    for dim in range(size):
        key_at, value_at = key_index(place, dim, slots), value_index(place, dim, slots)
        if into_pool:
            keys[key_at], values[value_at] = key[dim], value[dim]
        else:
            key[dim], value[dim] = keys[key_at], values[value_at]


def copy_tokens(
    kv: Any, cells: Any, slots: Any, plain: Any, size: int, first_head: int, into_pool: bool
) -> None:
    """Copies between `kv[layer, ...]` and `plain[layer, keys or values, kv head, token, :size]`."""
    layers, _, heads, tokens, stride = plain.shape
    _, pages, kv_heads, _, half_page = kv.shape
    for layer in range(layers):
        token = 0
        while token < tokens:
            page, place = divmod(cells[token], LANES)
            last = token + LANES - 1
            whole = size % LANES == place == 0 and last < tokens and cells[last] == cells[token] + LANES - 1
            # Blocks are scattered, so the hardware cannot guess which page comes next.
            ahead = (cells[min(last + 1, tokens - 1)] // LANES - page) * kv_heads * 2 * half_page
            for head in range(heads):
                keys = at(
                    address(kv), ((layer * pages + page) * kv_heads + first_head + head) * 2 * half_page
                )
                key = at(address(plain), ((layer * 2 * heads + head) * tokens + token) * stride)
                values, value = at(keys, half_page), at(key, heads * tokens * stride)
                if whole:
                    _copy_page(keys, values, key, value, size, stride, at(keys, ahead), into_pool)
                else:
                    _copy_token(keys, values, key, value, size, place, address(slots), into_pool)
            token += LANES if whole else 1
