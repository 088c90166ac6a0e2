"""kvrelay, through its own client."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from itertools import cycle
from pathlib import Path

from kvbench.load.outcome import RequestFailedError
from kvbench.load.server import Model, Usage
from kvrelay import AsyncClient, SamplingParams
from kvrelay.errors import KvrelayError


class GrpcServer:
    def __init__(
        self, address: str, api_key: str | None = None, tls: bool | Path = False, adapters: Sequence[str] = ()
    ) -> None:
        """Requests take the `adapters` in turn."""
        self._models = cycle(adapters or [""])
        self.where, self._client = address, AsyncClient(address, api_key=api_key, tls=tls)

    async def find_model(self) -> Model:
        with _as_failure():
            info = await self._client.model_info()
        return Model(info.name, info.vocab_size)

    async def stream(self, prompt: list[int], output_tokens: int, on_message: Callable[[int], None]) -> Usage:
        params = SamplingParams(max_tokens=output_tokens, temperature=0, ignore_eos=True)
        usage = None
        with _as_failure():
            async with aclosing(self._client.stream(prompt, params, model=next(self._models))) as parts:
                async for part in parts:
                    on_message(len(part.token_ids))
                    usage = part.usage
        if usage is None:
            raise RequestFailedError("cut short", "the stream ended before its reply did")
        return Usage(usage.completion_tokens, usage.cached_tokens)

    async def aclose(self) -> None:
        await self._client.close()


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except KvrelayError as error:
        raise RequestFailedError(error.code.replace("_", " "), str(error)) from error
