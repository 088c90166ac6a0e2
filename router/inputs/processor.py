"""Checks a request and turns each prompt into what a worker needs. All of it runs off the event loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.errors import InvalidRequestError
from kvrelay.types import ModelInfo
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2
from router.inputs.bad_words import encode_bad_words
from router.inputs.grammars import Grammar, Grammars
from router.inputs.reply_options import ReplyOptions
from router.inputs.seeds import Seeds, seeds_of
from router.inputs.truncation import truncated
from router.limits import validation
from router.limits.refusals import ContextOverflowError
from router.text.chat import RenderedChat
from router.text.markup import Markup
from router.text.model_text import ModelText
from router.text.special_tokens import BrokenText

GenerateRequest = pb.GenerateRequest | pb.GenerateStreamRequest

# `tokenize` also tells how far past the context a text is.
MAX_TOKENIZED = 1 << 20
_AS_GIVEN = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "min_tokens", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "allowed_token_ids"),
)


@dataclass(eq=False)
class ReadyPrompt:
    """What the choices of one prompt share."""

    token_ids: list[int]
    sampling: worker_pb2.Sampling
    max_tokens: int  # May be 0, which a worker's may not.
    options: ReplyOptions
    markup: Markup
    grammar: Grammar | None
    seeds: Seeds  # The whole request's.
    echo: str = ""
    text: str = ""  # If the reply is to have it.
    offsets: list[int] | None = None  # If its tokens are to be scored: where each is in `echo`, or 0.
    # Filled in once the first choice has its first token.
    scores: list[worker_pb2.Score] = field(default_factory=list)

    @property
    def bytes_per_score(self) -> int:
        """What one token's log-probabilities count for in a reply."""
        if not self.sampling.HasField("logprobs"):
            return 0
        return _score_bytes(len(self.sampling.logprob_token_ids) or self.sampling.logprobs)

    @property
    def echo_bytes(self) -> int:
        """What each choice's reply has of the prompt."""
        sampling = self.sampling
        if sampling.HasField("prompt_logprobs"):  # Each has a rank and an id too.
            per_score = 2 * _score_bytes(sampling.prompt_logprobs)
        else:
            per_score = _score_bytes(sampling.logprobs)
        return len(self.echo.encode()) + len(self.text.encode()) + len(self.offsets or ()) * per_score


class _Shared(NamedTuple):
    """What is worked out once for all of a request's prompts."""

    grammars: Grammars
    seeds: Seeds
    options: ReplyOptions
    bad_words: list[worker_pb2.BadWord]
    salt: str


def read_request(
    request: GenerateRequest,
    text: ModelText,
    model: ModelInfo,
    tenant: str,
    stop_if_closed: Callable[[], None],
) -> tuple[list[ReadyPrompt], int]:
    """Returns the prompts, and how many choices each gets."""
    params = pb.SamplingParams()
    params.CopyFrom(text.defaults)
    params.ClearField("max_tokens")  # The model's is cut to fit, where the client's is refused.
    params.MergeFrom(request.sampling)
    validation.check_params(params, model)
    if params.thinking_token_budget == -1:
        params.ClearField("thinking_token_budget")
    validation.check_count("cache_salt", request.cache_salt, validation.MAX_SALT_CHARACTERS, "characters")
    if not request.prompts:
        raise InvalidRequestError("prompt: must not be empty")
    completions = range(len(request.prompts) * params.n)
    validation.check_count("prompt", completions, validation.MAX_COMPLETIONS, "completions")
    prompts, size, grammars, seeds = [], 0, Grammars(params, text.marker_ids), seeds_of(request)
    bad_words = encode_bad_words(params.bad_words, text.tokenizer, model)
    shared = _Shared(grammars, seeds, ReplyOptions.of(params), bad_words, f"{tenant} {request.cache_salt}")
    for index, prompt in enumerate(request.prompts):
        stop_if_closed()
        params.seed = seeds.of_prompt(index)
        prompts.append(ready := _read_prompt(prompt, params, shared, text, model))
        reply_bytes = ready.echo_bytes + params.max_tokens * ready.bytes_per_score
        size += params.n * (4 * len(ready.token_ids) + ready.sampling.ByteSize() + reply_bytes)
        if size > validation.MAX_EXPANDED_BYTES:
            raise InvalidRequestError(
                "n: with a prompt, grammar, echo and log-probabilities for each completion, the request "
                f"passes the limit of {validation.MAX_EXPANDED_BYTES >> 20} MiB"
            )
    return prompts, params.n


def tokenize(prompt: pb.Prompt, text: ModelText) -> list[int]:
    return _all_token_ids(prompt, _rendered(prompt, text), text)


def tokenize_with_offsets(prompt: pb.Prompt, text: ModelText) -> tuple[list[int], list[tuple[int, int]]]:
    """Each token's start and end in the text, or in what the template makes of the chat."""
    token_ids = _all_token_ids(prompt, chat := _rendered(prompt, text), text)
    if not (token_ids and text.tokenizer):
        return token_ids, []
    source, adds = chat.text if chat else prompt.text, _adds_special_tokens(prompt)
    if isinstance(source, BrokenText) and text.chat.spellings:
        [encoding] = text.chat.spellings.twin.encode_batch([source.broken], add_special_tokens=adds)
        starts, ends = map(source.offsets, zip(*encoding.offsets, strict=True))
        return token_ids, [*zip(starts, ends, strict=True)]
    return token_ids, text.tokenizer.encode_batch([source], add_special_tokens=adds)[0].offsets


def _read_prompt(
    prompt: pb.Prompt, params: pb.SamplingParams, shared: _Shared, text: ModelText, model: ModelInfo
) -> ReadyPrompt:
    chat = _rendered(prompt, text)
    grammar = shared.grammars.for_prompt(chat)
    source = None if prompt.HasField("token_ids") else chat.text if chat else prompt.text
    if params.HasField("truncate_prompt_tokens"):
        whole = _all_token_ids(prompt, chat, text)
        added = text.encode("", 1, add_special_tokens=_adds_special_tokens(prompt)) if source else []
        token_ids = truncated(whole, added, params, model)
        source = source if len(token_ids) == len(whole) else None
    else:
        validation.check_count("prompt", prompt.token_ids.ids, model.max_model_len, "tokens")
        token_ids = _token_ids(prompt, chat, text, model.max_model_len, shared.salt if chat else None)
    room = model.max_model_len - len(token_ids)
    if params.fit_max_tokens and params.max_tokens > room > 0:
        params.max_tokens = room
    validation.check_length(len(token_ids), params, model)
    if source is None or text.highest_id >= model.vocab_size:
        validation.check_token_ids("prompt", token_ids, model)

    by_default = max(params.min_tokens, min(room, text.defaults.max_tokens or room))
    max_tokens = params.max_tokens if params.HasField("max_tokens") else by_default
    # Once a grammar has ended, there is nothing else to pick.
    eos = () if params.ignore_eos and not grammar else model.eos_token_ids
    sampling = worker_pb2.Sampling(
        **{name: getattr(params, name) for name in _AS_GIVEN},
        max_tokens=max(1, max_tokens),
        stop_token_ids=(*params.stop_token_ids, *eos),
        logprobs=params.logprobs if params.HasField("logprobs") else None,
        grammar=grammar.text if grammar else "",
        bad_words=shared.bad_words,
        logprob_token_ids=list(dict.fromkeys(params.logprob_token_ids)),
        prompt_logprobs=params.prompt_logprobs if params.HasField("prompt_logprobs") else None,
    )
    markup = chat.markup if chat else Markup()
    ready = ReadyPrompt(token_ids, sampling, max_tokens, shared.options, markup, grammar, shared.seeds)
    if params.return_prompt_text and text.tokenizer:
        ready.text = source or text.decode(token_ids)
    if params.echo:
        if source is None:
            ready.echo, offsets = text.text_and_offsets(token_ids)
        else:
            ready.echo = source
            offsets = text.offsets_in(source, add_special_tokens=_adds_special_tokens(prompt))
        ready.offsets = offsets if params.HasField("logprobs") or params.HasField("prompt_logprobs") else None
    elif params.HasField("prompt_logprobs"):
        ready.offsets = [0] * len(token_ids)
    return ready


def _score_bytes(alternatives: int) -> int:
    return validation.BYTES_PER_SCORE + validation.BYTES_PER_TOP_LOGPROB * alternatives


def _rendered(prompt: pb.Prompt, text: ModelText) -> RenderedChat | None:
    if not prompt.HasField("chat"):
        return None
    validation.check_reasoning_effort(prompt.chat.reasoning_effort)
    return text.chat.render(prompt.chat)


def _all_token_ids(prompt: pb.Prompt, chat: RenderedChat | None, text: ModelText) -> list[int]:
    """Even those past the context."""
    validation.check_count("prompt", prompt.token_ids.ids, MAX_TOKENIZED, "tokens")
    try:
        token_ids = _token_ids(prompt, chat, text, MAX_TOKENIZED)
    except ContextOverflowError:  # That limit is not the model's.
        raise InvalidRequestError(f"prompt: more tokens than the limit of {MAX_TOKENIZED}") from None
    validation.check_count("prompt", token_ids, MAX_TOKENIZED, "tokens")
    return token_ids


def _token_ids(
    prompt: pb.Prompt, chat: RenderedChat | None, text: ModelText, limit: int, salt: str | None = None
) -> list[int]:
    if prompt.HasField("token_ids"):
        return list(prompt.token_ids.ids)
    if not (source := chat.text if chat else prompt.text):
        return []
    return text.encode(source, limit, add_special_tokens=_adds_special_tokens(prompt), salt=salt)


def _adds_special_tokens(prompt: pb.Prompt) -> bool:
    """A chat template puts them in itself."""
    return prompt.add_special_tokens if prompt.HasField("add_special_tokens") else not prompt.HasField("chat")
