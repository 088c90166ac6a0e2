"""`LLM` itself: it turns calls in vLLM's shapes into those of a `Client`."""

import operator
import os
import random
import secrets
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from kvrelay.client import Client
from kvrelay.errors import InvalidRequestError, KvrelayError, StartupError
from kvrelay.offline.outputs import RequestOutput
from kvrelay.requests import pack_params, pack_prompt
from kvrelay.types import Chat, Message, Prompt, SamplingParams

# Enough to fill a GPU's batch and the next.
_COMPLETIONS_PER_WORKER = {"cpu": 256, "cuda": 2048}
_OWN_SETTINGS = ("host", "api_key", "api_key_file", "allow_unauthenticated", "ssl_certfile", "ssl_keyfile")
# As in vLLM, the model's generation config applies only if a call has no parameters of its own.
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_PROMPT_KEYS = {"prompt", "prompt_token_ids"}
_PROMPT_FORMS = 'a prompt is a text, {"prompt": TEXT}, {"prompt_token_ids": IDS} or a list of token ids'


class LoRARequest(NamedTuple):
    lora_name: str
    lora_int_id: int  # Give a new one for new values at the same path.
    lora_path: str


class _ModelsDefaults(SamplingParams):
    """Its unset fields come from the model's generation config."""


class LLM:
    """Starts a cluster on this machine, and stops it on `close`, or when the object or its process ends."""

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = None, **settings: Any) -> None:
        """`settings` are the flags of `kvrelay serve` or `vllm serve`. `seed` is for requests with none."""
        # Late, so that a client alone starts fast.
        from kvrelay.config import merge_settings
        from kvrelay.offline.cluster import OwnCluster

        if own := settings.keys() & _OWN_SETTINGS:
            raise StartupError(f"{min(own)}: an LLM's cluster serves only its script; use `kvrelay serve`")
        if "dtype" in settings:
            settings["dtype"] = str(settings["dtype"]).removeprefix("torch.")
        self.api_key = key = secrets.token_hex()
        defaults = {
            "log_level": "warning", "enable_sleep_mode": True, "weight_update_root": "/",
            "lora_root": "/" if settings.get("enable_lora") else None,
            "max_queued_requests": 1 << 20, "max_queue_seconds": 1e6,
        }  # fmt: skip
        gathered = merge_settings(
            {"port": 0, "grpc_port": 0, **settings, "model": os.fspath(model)}, defaults
        )
        access = dict.fromkeys(_OWN_SETTINGS) | {"host": "127.0.0.1", "api_key": [f"{key} admin"]}
        self._settings = gathered.model_copy(update=access | {"allow_unauthenticated": False})
        self._cluster = OwnCluster(self._settings)
        self.url, self.address = self._cluster.url, self._cluster.address
        self.client = Client(self.address, api_key=key)
        self._stop = weakref.finalize(self, self._cluster.stop)
        devices = [one["device"].partition(":")[0] for one in self.client.status()["workers"]]
        self._most_completions = sum(_COMPLETIONS_PER_WORKER[one] for one in devices)
        self._seeds = None if seed is None else random.Random(seed)
        self._adapters: dict[str, LoRARequest] = {}

    def generate(
        self,
        prompts: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestOutput]:
        """Takes one prompt or several. The results are in their order."""
        given = _listed(prompts)
        prompts = [*map(_listed, given)] if isinstance(given, list) else [given]
        if isinstance(given, list) and prompts and isinstance(prompts[0], int):
            prompts = [prompts]
        return self._run([*map(_prompt_of, prompts)], sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Takes one conversation or several."""
        given = _listed(messages)
        several = given if isinstance(given, list) and not _is_conversation(given) else [given]
        if not all(map(_is_conversation, several := [*map(_listed, several)])):
            raise InvalidRequestError(
                'messages: a conversation is a list such as [{"role": "user", "content": "Hi"}]'
            )
        chats: list[Prompt] = [
            Chat(
                one,
                tools or (),
                "auto",
                True,
                chat_template_kwargs,
                add_generation_prompt,
                continue_final_message,
            )
            for one in several
        ]
        return self._run(chats, sampling_params, lora_request, use_tqdm)

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], *, abort_all_requests: bool = False
    ) -> str:
        """Returns the weights id, with which each result's `system_fingerprint` now begins."""
        folder = Path(model_path).expanduser().absolute()
        return self._open().update_weights_from_disk(folder, abort_all_requests=abort_all_requests)

    def sleep(self, level: int = 1) -> None:
        """At either level, the weights wait in host memory and the KV is dropped."""
        self._open().sleep()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """It wakes everything, whatever the `tags`."""
        self._open().wake_up()

    def is_sleeping(self) -> bool:
        return bool(self._open().status()["is_sleeping"])

    def reset_prefix_cache(self) -> bool:
        self._open().reset_prefix_cache()
        return True

    def get_default_sampling_params(self) -> SamplingParams:
        return _ModelsDefaults()

    def get_tokenizer(self) -> Any:
        """It imports transformers, and so torch."""
        from transformers import AutoTokenizer

        model, folder = self._settings.model, Path(self._settings.model).expanduser()
        return AutoTokenizer.from_pretrained(
            folder if folder.is_dir() else model, revision=self._settings.revision
        )

    def close(self) -> None:
        self.client.close()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Client:
        if not self._stop.alive:
            raise KvrelayError("this LLM has been closed")
        return self.client

    def _run(self, prompts: list[Prompt], params: Any, adapters: Any, use_tqdm: bool) -> list[RequestOutput]:
        from kvrelay.offline.job import Request, run_job

        client, count = self._open(), len(prompts)
        params = _ModelsDefaults() if params is None else params
        each_params = _for_each("sampling_params", params, SamplingParams, count)
        each_adapter = [*map(self._load, _for_each("lora_request", adapters, LoRARequest | None, count))]
        for one in {id(one): one for one in each_params}.values():  # Before any work is done.
            pack_params(one)
        for place, prompt in enumerate(prompts):
            try:
                pack_prompt(prompt)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{error} (prompt {place})") from None

        def request_at(place: int) -> Request:
            own, changes = each_params[place], dict[str, Any](return_token_ids=True, fit_max_tokens=True)
            if not isinstance(own, _ModelsDefaults):
                changes |= {name: value for name, value in _NEUTRAL.items() if getattr(own, name) is None}
            if own.seed is None and self._seeds:
                changes["seed"] = self._seeds.getrandbits(53)
            is_chat = isinstance(prompts[place], Chat)
            return Request(
                prompts[place], replace(own, **changes, return_prompt_text=is_chat), each_adapter[place]
            )

        return run_job(client, count, request_at, self._most_completions, shows_progress=bool(use_tqdm))

    def _load(self, request: LoRARequest | None) -> str:
        if request is None:
            return ""
        if not self._settings.enable_lora:
            raise InvalidRequestError("lora_request: this LLM was made without enable_lora=True")
        if self._adapters.get(name := f"lora-{request.lora_int_id}") != request:
            folder = Path(request.lora_path).expanduser()
            self.client.load_lora_adapter(
                name, folder.absolute() if folder.is_dir() else f"hf://{request.lora_path}", load_inplace=True
            )
            self._adapters[name] = request
        return name


def _listed(given: Any) -> Any:
    """Arrays, tensors, tuples and generators become lists, and an array's element a number."""
    given = given.tolist() if hasattr(given, "tolist") else given
    return [*given] if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else given


def _is_conversation(given: Any) -> bool:
    return bool(isinstance(given, list) and given and all(isinstance(one, Mapping) for one in given))


def _prompt_of(given: Any) -> Prompt:
    value, may_be_text = given, True
    if isinstance(given, Mapping) and given.keys() & _PROMPT_KEYS:
        if others := [key for key, one in given.items() if key not in _PROMPT_KEYS and one is not None]:
            raise InvalidRequestError(f"prompts: {others[0]!r} is not supported; {_PROMPT_FORMS}")
        may_be_text = given.get("prompt_token_ids") is None
        value = given.get("prompt" if may_be_text else "prompt_token_ids")
    if isinstance(value := _listed(value), str) and may_be_text:
        return value
    if isinstance(value, list) and value:
        with suppress(TypeError):
            return [*map(operator.index, value)]
        value = value[0]
    advice = "; for messages, call chat" * (isinstance(value, Mapping) and "role" in value)
    raise InvalidRequestError(f"prompts: {_PROMPT_FORMS}, and not {given!r:.80}{advice}")


def _for_each(name: str, given: Any, kind: Any, count: int) -> list[Any]:
    each = [given] * count if isinstance(given, kind) else given
    if not (
        isinstance(each, list | tuple) and len(each) == count and all(isinstance(one, kind) for one in each)
    ):
        raise InvalidRequestError(
            f"{name}: give one for all, or a list with one for each of the {count} prompt(s)"
        )
    return list(each)
