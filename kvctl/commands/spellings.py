"""Reads a serving command's arguments as vLLM would, and hands Typer only the spellings that it knows."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from typer import Context
from typer.core import TyperCommand

from kvrelay.config import read_config
from kvrelay.errors import StartupError
from kvrelay.settings import Settings
from kvrelay.vllm_flags import FLAGS, OTHER_NAMES
from kvrelay.vllm_settings import flag_of, json_object

_OF_SEVERAL = ("api_key", "served_model_name")
_OBJECTS = {name for name, field in Settings.model_fields.items() if field.annotation == dict[str, Any]}


class ServingCommand(TyperCommand):
    """Its function gets the rest of its flags from `with_vllm_flags`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            spelling[2:].replace("-", "_"): not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for spelling in (*parameter.opts, *parameter.secondary_opts)
            if spelling.startswith("--")
        }
        arguments = _Arguments(args, takes_value)
        ctx.meta[__name__] = arguments.values
        rest = super().parse_args(ctx, arguments.for_typer)
        # Taken for the model, a key would be logged, and sent to the hub.
        if arguments.model_follows == "api_key" and _has_a_model(ctx.params["config"]):
            raise StartupError(
                "the word after the key may be a model or a key; name the model first, or repeat --api-key"
            )
        return rest


def with_vllm_flags(context: Context, flags: dict[str, Any]) -> dict[str, Any]:
    return {**flags, **context.meta[__name__]}


class _Arguments:
    def __init__(self, words: Iterable[str], takes_value: dict[str, bool]) -> None:
        self.for_typer: list[str] = []
        self.values: dict[str, Any] = {}  # What Typer has no way to read.
        self.model_follows = ""  # The flag whose second value was taken for the model.
        self._words, self._takes_value = deque(words), takes_value
        self._models: list[str] = []
        self._further: list[tuple[str, str]] = []  # The values after a flag's first, each with its name.
        self._dotted: list[tuple[str, str, str]] = []
        while self._words:
            word = self._words.popleft()
            if word == "--":
                self._models += self._words
                break
            if not _is_flag(word):
                self._models.append(word)
            elif not self._read_flag(word):
                self.for_typer = [word.partition("=")[0]]  # Typer refuses it, and suggests others.
                return
        self._find_model()
        for name, path, text in self._dotted:
            self.values[name] = _with_key(name, self.values.get(name, {}), path, text)
        self.for_typer += ["--", *self._models]

    def _read_flag(self, word: str) -> bool:
        """Returns whether it is known."""
        spelling, equals, text = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
        attached = text if equals else None
        head, _, path = spelling.partition(".")
        name = OTHER_NAMES.get(head.replace("_", "-")) or head.removeprefix("--").replace("-", "_")
        flag, negated = FLAGS.get(name), FLAGS.get(name.removeprefix("no_"))
        if path:
            if not (name in _OBJECTS or (flag and flag.arity == "one")):
                return False
            self._dotted.append((name, path, self._value(name, attached)))
        elif name == "model":
            self._models.append(self._value(name, attached))
        elif name in _OBJECTS:
            self.values[name] = self._value(name, attached)
        elif name in self._takes_value:
            self._read_own(name, attached)
        elif negated and negated.arity == "none":
            if attached is not None:
                raise StartupError(f"{flag_of(name)} takes no value")
            self.values[name.removeprefix("no_")] = bool(flag)
        elif flag:
            value = self._value(name, attached)
            self.values[name] = [value, *self._run()] if flag.arity == "several" else value
        else:
            return False
        return True

    def _read_own(self, name: str, attached: str | None) -> None:
        if attached is None and not self._takes_value[name]:
            self.for_typer.append(flag_of(name))
            return
        value = self._value(name, attached)
        if name == "lora_modules":  # These can be told from the model's name.
            further = self._run(lambda word: "=" in word or word.startswith("{"))
            self.values[name] = [*self.values.get(name, []), value, *further]
            return
        if name not in _OF_SEVERAL:
            self.for_typer.append(f"{flag_of(name)}={value}")
            return
        further = self._run() if attached is None else []
        self._further += [(name, word) for word in further]
        # Repeating the flag adds keys, but replaces names.
        earlier = self.values.get(name, []) if name == "api_key" else []
        self.values[name] = [*earlier, value, *further]

    def _value(self, name: str, attached: str | None) -> str:
        if attached is None and (not self._words or self._words[0].startswith("--")):
            raise StartupError(f"{flag_of(name)} needs a value")  # Or it would swallow the next flag unsaid.
        return self._words.popleft() if attached is None else attached

    def _run(self, fits: Callable[[str], bool] = lambda word: True) -> list[str]:
        """The words up to the next flag."""
        run = []
        while self._words and not _is_flag(self._words[0]) and fits(self._words[0]):
            run.append(self._words.popleft())
        return run

    def _find_model(self) -> None:
        """In `--api-key K MODEL`, the second word is the model. Errors show no word, as it may be a key."""
        if not self._models and len(self._further) == 1:
            name, word = self._further.pop()
            self.model_follows = name
            self._models.append(word)
            if word in self.values[name][1:]:  # Unless a later flag has replaced it.
                del self.values[name][self.values[name].index(word, 1)]
        if not self._models and self._further:
            raise StartupError(f"name the model first when {flag_of(self._further[0][0])} has several values")
        if len(self._models) > 1:
            raise StartupError(f"{len(self._models)} arguments belong to no flag; only the model may")


def _has_a_model(config: str | None) -> bool:
    return bool(os.environ.get("KVRELAY_MODEL") or read_config(Path(config) if config else None).get("model"))


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _with_key(name: str, whole: object, path: str, text: str) -> dict[str, Any]:
    """`--flag.a.b 1` is {"a": {"b": 1}}, and `--flag.a+ x,y` adds to a list."""
    inner = result = json_object(name, whole)
    *parents, key = path.removesuffix("+").split(".")
    for parent in parents:
        if not isinstance(inner.get(parent), dict):
            inner[parent] = {}
        inner = inner[parent]
    if path.endswith("+"):
        earlier = inner.get(key)
        inner[key] = (earlier if isinstance(earlier, list) else []) + text.split(",")
        return result
    try:
        inner[key] = json.loads(text)
    except ValueError:
        # As text, False would count as true in a template.
        inner[key] = {"True": True, "False": False}.get(text, text)
    return result
