"""Runs of tokens that complete no character."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from router.text.detokenize import Detokenizer, UnspacedDetokenizer
from tests.support.models import BOS, VOCABULARY, byte_ids, byte_tokenizer, sentencepiece

LEAD, TRAIL, _ = byte_ids("漢")


class CountingDecoder:
    tokens = 0

    def __init__(self, decoder):
        self._decoder = decoder

    def decode_chain(self, tokens):
        self.tokens += len(tokens) + 1
        return [self._decoder.decode(tokens)]


def streamed(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer, [])
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


@pytest.mark.parametrize(
    ("make", "token"),
    [(byte_tokenizer, LEAD), (byte_tokenizer, TRAIL), (sentencepiece, 0xE6), (sentencepiece, 0xFF)],
)
def test_lone_bytes_take_linear_work(make, token):
    tokenizer = make()
    tokenizer.decoder = decoders.Decoder.custom(counter := CountingDecoder(make().decoder))
    assert streamed(tokenizer, [token] * 1000) == "\ufffd" * 1000
    assert counter.tokens < 30 * 1000


@pytest.mark.parametrize("token", [BOS, VOCABULARY - 1], ids=["special", "past the tokenizer"])
def test_tokens_without_text_are_not_decoded_at_all(token):
    tokenizer = byte_tokenizer()
    tokenizer.decoder = decoders.Decoder.custom(counter := CountingDecoder(decoders.ByteLevel()))
    first, *rest = byte_ids("漢")
    assert streamed(tokenizer, [first, *[token] * 1000, *rest]) == "漢"
    assert counter.tokens < 100


def test_the_space_that_a_decoder_puts_between_special_tokens_can_be_dropped():
    tokenizer = Tokenizer(models.WordPiece({"a": 0}))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(["<x>", "<y>"])
    spaced, unspaced = (
        Detokenizer(tokenizer, [], skip_special_tokens=False),
        UnspacedDetokenizer(tokenizer, []),
    )
    assert "".join(map(spaced.add, [0, 1, 2, 0])) == "a <x> <y> a"
    assert "".join(map(unspaced.add, [0, 1, 2, 0])) == "a <x><y> a"


def straddling():
    """Bytes, and tokens that end one character and begin the next."""
    symbols = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str("a漢🦊漢")[
        0
    ][0]
    pieces = {symbols[start : start + size] for size in (1, 2, 3) for start in range(len(symbols))}
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(sorted(pieces))}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


STRADDLING = straddling()


@given(
    st.lists(st.tuples(st.integers(0, STRADDLING.get_vocab_size() - 1), st.sampled_from([1, 1, 14, 15, 40])))
)
def test_long_broken_runs_stream_as_they_decode(runs):
    tokens = [token for token, count in runs for _ in range(count)]
    assert streamed(STRADDLING, tokens) == STRADDLING.decode(tokens)


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("tokenizer", [STRADDLING, byte_tokenizer(), sentencepiece()])
def test_remembered_texts_change_no_token_s_text(tokenizer, skips):
    rng, size = random.Random(0), tokenizer.get_vocab_size()
    for _ in range(1500):
        few = [rng.randrange(size) for _ in range(3)] + [rng.randrange(size - 6, size + 1) for _ in range(4)]
        prompt, tokens = rng.choices(few, k=rng.randrange(3)), rng.choices(few, k=rng.randrange(40))
        both = [Detokenizer(tokenizer, prompt, skip_special_tokens=skips) for _ in range(2)]
        both[1]._known = None
        remembering, plain = ([*map(one.add, tokens), one.flush()] for one in both)
        assert remembering == plain, (prompt, tokens)
    assert both[0]._known
