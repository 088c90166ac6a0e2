"""A model's tokenizer, chat template and end-of-sequence ids."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from kvrelay.errors import InvalidRequestError, StartupError, explained
from kvrelay.types import Message

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# More than cutting a text in mid-word can add.
_CUT_TOKENS = 256


class ModelText:
    """With no tokenizer, which dummy weights allow, prompts are token ids and replies have no text."""

    def __init__(self, folder: Path, *, tokenizer_required: bool) -> None:
        self._wrapper: Any = None
        self.tokenizer: Tokenizer | None = None
        eos_ids = _eos_ids(folder / "generation_config.json") or _eos_ids(folder / "config.json")
        if any((folder / name).exists() for name in _VOCABULARY_FILES):
            with explained(f"cannot load the config and tokenizer in {folder}"):
                self._wrapper = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                self.tokenizer = self._wrapper.backend_tokenizer
                self._wrapper.backend_tokenizer.no_truncation()
                self._wrapper.backend_tokenizer.no_padding()
            eos_ids.append(self._wrapper.eos_token_id)
        elif tokenizer_required:
            raise StartupError(f"{folder} has no tokenizer.json")
        self.eos_token_ids: list[int] = sorted({token for token in eos_ids if token is not None})
        self.has_chat_template = bool(self._wrapper and self._wrapper.chat_template)

    def encode(self, text: str, limit: int, *, add_special_tokens: bool = True) -> list[int]:
        """Tokenising takes over 100 bytes a character, so a text far past `limit` is refused by its start."""
        if self.tokenizer is None:
            raise InvalidRequestError("prompt: this model has no tokenizer, so send token ids")
        characters = 8 * limit + _CUT_TOKENS
        while True:
            # Only the batch call lets other threads run meanwhile.
            [encoding] = self.tokenizer.encode_batch_fast(
                [text[:characters]], add_special_tokens=add_special_tokens
            )
            if characters >= len(text):
                return list(encoding.ids)
            if len(encoding) > limit + _CUT_TOKENS:
                raise InvalidRequestError(
                    f"prompt: its first {characters} characters are {len(encoding)} tokens, "
                    f"past the limit of {limit}"
                )
            characters *= 2

    def encode_chat(self, messages: Sequence[Message], limit: int) -> list[int]:
        if not self.has_chat_template:
            raise InvalidRequestError("messages: this model has no chat template, so send text")
        for message in messages:
            if not message["role"]:
                raise InvalidRequestError("messages: each needs a role, such as 'user'")
        try:
            text = self._wrapper.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise InvalidRequestError(f"messages: the chat template refuses them: {error}") from None
        return self.encode(text, limit, add_special_tokens=False)  # The template has put them in.


def _eos_ids(path: Path) -> list[int | None]:
    with explained(f"cannot read {path}"):
        ids = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    return ids if isinstance(ids, list) else [] if ids is None else [ids]
