"""What the Responses and Messages APIs do with a request that has been let in."""

from kvrelay.v1 import inference_pb2 as pb
from router.frontend.anthropic.replies import MessageShaper
from router.frontend.anthropic.requests import CountTokensRequest, MessagesRequest
from router.frontend.blocks import BlockShaper
from router.frontend.responses.replies import ResponseShaper
from router.frontend.responses.requests import ResponsesRequest
from router.frontend.sending import Exchange, send_stream, send_whole
from router.frontend.translation import OMITTED_HEADER, Omitted, Translated
from router.limits.refusals import ContextOverflowError
from router.router import Router


async def create_response(router: Router, body: ResponsesRequest, exchange: Exchange) -> None:
    request, name = await _pack(body, exchange), router.check_model(body.model, exchange.caller)
    shaper = await exchange.ticket.run_if_large(lambda: ResponseShaper(body, name, exchange.ticket))
    body.drop_inputs()
    try:
        await _generate(router, request, shaper, exchange, is_stream=bool(body.stream))
    except ContextOverflowError as error:
        if not body.stream:
            raise
        # Codex knows an overflow only as an event.
        await exchange.fail_as_stream(error, shaper.failure_events(error))


async def create_message(router: Router, body: MessagesRequest, exchange: Exchange) -> None:
    request, shaper = (
        await _pack(body, exchange),
        MessageShaper(body, router.check_model(body.model, exchange.caller)),
    )
    body.drop_inputs()
    await _generate(router, request, shaper, exchange, is_stream=bool(body.stream))


async def count_tokens(router: Router, body: CountTokensRequest, exchange: Exchange) -> None:
    [prompt] = (await _pack(body, exchange)).prompts
    body.drop_inputs()
    await exchange.answer({"input_tokens": len(await router.tokenize(prompt, exchange.ticket))})


async def _pack(body: Translated, exchange: Exchange) -> pb.GenerateRequest:
    omitted = Omitted()
    request = await exchange.ticket.run_if_large(lambda: body.pack(omitted))
    if counts := str(omitted):
        exchange.reply_headers.append((OMITTED_HEADER.encode(), counts.encode()))
    return request


async def _generate(
    router: Router, request: pb.GenerateRequest, shaper: BlockShaper, exchange: Exchange, *, is_stream: bool
) -> None:
    caller, ticket, entry, send, *_ = exchange
    # Agents ask for the same length in every turn, so these APIs take it as a cap.
    request.sampling.fit_max_tokens = True
    async with router.serving(request, caller, ticket, entry) as reply:
        shaper.follow(reply)
        if is_stream:
            await send_stream(reply, shaper, shaper.failure_events, exchange)
        else:
            await send_whole(reply, shaper, send)
