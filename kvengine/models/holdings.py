"""Whatever holds a model's weights on the device, so that new weights can be written over them.

A model's constructor makes each such thing through `hold`. To stage new weights, it runs again with `Staged`,
which keeps the arguments on the host. The two lists then match one for one.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor

from kvengine.quantization.matrices import Quantised
from kvrelay.errors import StartupError

Held = TypeVar("Held")


class Holder(Protocol):
    def hold(self, make: Callable[..., Held], *arguments: Any) -> Held:
        """`make` gives a number, an array, or something whose `put` takes the same arguments."""


class Holdings:
    def __init__(self) -> None:
        self._held: list[Any] = []
        self._forms: list[object] = []

    def hold(self, make: Callable[..., Held], *arguments: Any) -> Held:
        arguments, form = _with_form(arguments)
        self._forms.append(form)
        self._held.append(held := make(*arguments))
        return held

    def check(self, staged: "Staged") -> None:
        for index, own in enumerate(self._forms):
            if own != (new := staged.forms[index] if index < len(staged.forms) else None):
                raise StartupError(f"it is stored otherwise than the served weights: {new} against {own}")

    def overwrite(self, staged: "Staged") -> None:
        """Nothing moves, so recorded calls and captured graphs stay valid. It uses `staged` up."""
        while staged.arguments:  # If the device has no room for one, a later call goes on from there.
            held, arguments = self._held[len(staged.arguments) - 1], staged.arguments[-1]
            if isinstance(held, Tensor) or hasattr(held, "__array__"):
                torch.as_tensor(held).copy_(*arguments)
            elif not isinstance(held, float):  # Numbers are part of the form.
                held.put(*arguments)
            staged.arguments.pop()


class Staged:
    def __init__(self) -> None:
        self.arguments: list[Any] = []
        self.forms: list[object] = []

    def hold(self, make: Callable[..., Held], *arguments: Any) -> Held:
        arguments, form = _with_form(arguments)
        self.forms.append(form)
        self.arguments.append([*map(_on_host, arguments)])
        return cast(Held, None)


def _with_form(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], object]:
    """Experts come one by one, and the first stands for all."""
    firsts = [next(one) if isinstance(one, Iterator) else one for one in arguments]
    whole = (
        chain([first], one) if one is not first else one for one, first in zip(arguments, firsts, strict=True)
    )
    return tuple(whole), _form(tuple(firsts))


def _form(value: Any) -> object:
    if isinstance(value, Quantised):
        return f"{value.kind} {[*value.shape]} in groups of {value.group}"
    if isinstance(value, Tensor):  # Its dtype is left out, since writing it casts it.
        return f"unquantised {[*value.shape]}"
    return [*map(_form, value)] if isinstance(value, tuple) else value


def _on_host(value: Any) -> Any:
    """Rounding happens on the device, as at a start, but it has no room for two sets of weights."""
    if isinstance(value, Quantised):
        return replace(value, codes=value.codes.cpu(), scales=value.scales.cpu(), zeros=value.zeros.cpu())
    if isinstance(value, Iterator):
        return [tuple(map(_on_host, pair)) for pair in value]
    return value.cpu() if isinstance(value, Tensor) else value
