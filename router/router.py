"""The one request path behind both front doors.

`submit` checks a request and tokenises it, once. The dispatcher places it, the links carry that
to workers, and their tokens come back into the `Reply` that the front door is reading.
"""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from kvrelay import wire
from kvrelay.errors import UnavailableError, UnknownModelError
from kvrelay.settings import Settings
from kvrelay.types import Message, ModelInfo, Prompt, SamplingParams
from kvrelay.v1 import inference_pb2, worker_pb2
from router import validation
from router.dispatcher import NO_WORKER, Dispatcher
from router.links import Links
from router.reply import Reply
from router.text import ModelText


class Router:
    def __init__(self, settings: Settings, text: ModelText) -> None:
        self.model_name, self._text = settings.public_name, text
        self._dispatcher = Dispatcher(settings.placement, settings.max_queued_requests)
        self.links = Links(self._dispatcher)

    @property
    def worker_count(self) -> int:
        return len(self._dispatcher.workers)

    async def submit(
        self, prompt: Prompt, params: SamplingParams, *, model: str = "", cache_salt: str = ""
    ) -> Reply:
        """The caller must `close` the reply, however it ends."""
        if model not in ("", self.model_name):
            raise UnknownModelError(f"model: {model[:100]!r} is not served here; {self.model_name!r} is")
        info = self.model_info()
        validation.check_params(params, cache_salt, info)
        token_ids = await self._tokenize(prompt, info.max_model_len)
        validation.check_prompt(token_ids, params, info)
        params = validation.with_defaults(params, len(token_ids), info)

        reply = Reply(uuid.uuid4().hex, self._text.tokenizer, token_ids, params)
        sampling = wire.pack_params(replace(params, stop=()))  # Workers never see text.
        sequence = worker_pb2.SequenceSpec(
            token_ids=token_ids, prompt_length=len(token_ids), sampling=sampling, cache_salt=cache_salt
        )
        self._dispatcher.submit(reply.id, sequence, reply)
        self.links.flush()
        return reply

    def close(self, reply: Reply) -> None:
        """Cancels the request, unless it has ended."""
        self._dispatcher.cancel(reply.id)
        self.links.flush()
        reply.fail(UnavailableError("the request was cancelled"))

    def model_info(self) -> ModelInfo:
        """Limits are the least of any worker's, so that a request can run wherever it lands."""
        if not (workers := [worker.info for worker in self._dispatcher.workers]):
            raise UnavailableError(NO_WORKER)
        return ModelInfo(
            name=self.model_name,
            max_model_len=min(worker.max_sequence_tokens for worker in workers),
            vocab_size=min(worker.vocab_size for worker in workers),
            eos_token_ids=self._text.eos_token_ids,
            has_chat_template=self._text.has_chat_template,
        )

    def status(self) -> inference_pb2.GetStatusResponse:
        dispatcher = self._dispatcher
        workers = sorted(
            dispatcher.workers, key=lambda worker: (worker.info.role != "prefill", worker.info.pid)
        )
        return inference_pb2.GetStatusResponse(
            placement=dispatcher.placement,
            requests=len(dispatcher.requests),
            queued=len(dispatcher.queue),
            workers=[worker.status() for worker in workers],
        )

    async def _tokenize(self, prompt: Prompt, limit: int) -> list[int]:
        if not prompt:
            return []
        if isinstance(prompt, str):
            return await asyncio.to_thread(self._text.encode, prompt, limit)
        if wire.is_chat(prompt):
            return await asyncio.to_thread(self._text.encode_chat, cast(Sequence[Message], prompt), limit)
        return list(cast(Sequence[int], prompt))
