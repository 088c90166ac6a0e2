"""Keeps a cluster busy with a list of requests of any length, and collects the results in order."""

import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from tqdm.auto import tqdm

from kvrelay.client import Client, Submitted
from kvrelay.errors import KvrelayError, OverloadedError
from kvrelay.offline.outputs import RequestOutput, output_of
from kvrelay.types import Chat, Prompt, SamplingParams

_PAUSE_SECONDS = 0.1


class Request(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    adapter: str = ""


def run_job(
    client: Client,
    count: int,
    request_at: Callable[[int], Request],
    most_completions: int,
    *,
    shows_progress: bool,
) -> list[RequestOutput]:
    """A failure cancels the rest. The error then has the `outputs` so far, with None for the others."""
    outputs: list[RequestOutput | None] = [None] * count
    in_flight, ended = dict[int, tuple[Request, Submitted]](), SimpleQueue[int]()
    sent = completions = tokens = place = 0

    def send(place: int, request: Request) -> None:
        prompt, params, adapter = request
        if isinstance(prompt, Chat):  # As vLLM does, it leaves thinking and tool calls in the text.
            prompt = client.tokenize(prompt)
        in_flight[place] = request, (call := client.submit(prompt, params, model=adapter))
        call.when_done(partial(ended.put, place))

    try:
        with tqdm(total=count, desc="Processed prompts", disable=not shows_progress) as bar:
            while sent < count or in_flight:
                if sent < count and completions < most_completions and ended.empty():
                    send(place := sent, request := request_at(sent))
                    sent, completions = sent + 1, completions + request.params.n
                    continue
                request, call = in_flight.pop(place := ended.get())
                try:
                    results = call.result()
                except OverloadedError:  # Long prompts can fill the router's memory first.
                    time.sleep(_PAUSE_SECONDS)
                    send(place, request)
                    continue
                text = request.prompt if isinstance(request.prompt, str) else results[0].prompt_text or None
                outputs[place] = output_of(
                    place, text, results, are_ranked=not request.params.logprob_token_ids
                )
                completions, tokens = (
                    completions - len(results),
                    tokens + sum(len(one.token_ids) for one in results),
                )
                bar.set_postfix_str(f"{tokens} output tokens", refresh=False)
                bar.update()
    except KvrelayError as error:
        failure = type(error)(f"{error} (prompt {place})")
        failure.outputs = outputs  # type: ignore[attr-defined]
        raise failure from None
    finally:
        for _, call in in_flight.values():
            call.cancel()
    return [one for one in outputs if one]
