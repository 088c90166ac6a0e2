"""Decides how many guessed tokens a step checks for each stream. No tensor or clock.

A guess stands only if it is the token that its position's draw gives, so guessing changes no output.
The likeliest guesses go in, for as long as they raise the step's expected tokens per second.
"""

from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace

from kvengine.guessers import Guesser, Offer
from kvengine.plan import Chunk, Drafting, Draw, Plan, work_of
from kvengine.sequence import Sequence
from kvrelay.step_time import StepTimes

MOST_GUESSES = 11
# Less is within the error of the odds and the costs.
_LEAST_GAIN = 1.04
# A draft model that catches up may add this many steps' time to one.
_CATCH_UP_STEPS = 3
# A stream is expected to go on for this many steps, or for as many as it has had.
_EXPECTED_STEPS = 64


class Speculator:
    def __init__(self, guesser: Guesser, most_draft_tokens: int = 0) -> None:
        self.guesser, self._most_draft_tokens = guesser, most_draft_tokens
        # Fitted to the steps of streams alone, in which a few more rows cost far less than a prompt's do.
        self._times, self.draft_times = StepTimes(), StepTimes()
        self.guesses = self.accepted = 0

    def start_from(self, times: StepTimes) -> None:
        self._times = deepcopy(times)

    def observe(self, plan: Plan, seconds: float, drafting: Drafting) -> None:
        self._times.observe(work_of(plan), seconds - drafting.seconds)
        self.draft_times.observe(drafting.work, drafting.seconds)

    def choose(self, room: Mapping[Sequence, int], rows: int) -> dict[Sequence, Offer]:
        """`room` has the most guesses for each of the step's streams, and `rows` is the most for all."""
        cost, draft = self._times.cost, self.draft_times.cost
        if rows < 1 or not cost.step:
            return {}
        tokens, seconds = float(len(room)), cost.decode_step(len(room), sum(map(len, room)))
        plain_rate, limit = tokens / seconds, self._longest_step(room)
        offers, candidates = {}, list[tuple[float, int, float, Sequence]]()
        for one, most in room.items():
            offer = offers[one] = self.guesser.offer(one, min(most, MOST_GUESSES))
            each = cost.token + cost.sequence + cost.pair * len(one) + draft.chunk(len(one), 1)
            steps = min(one.max_length - len(one), max(_EXPECTED_STEPS, len(one) - one.prompt_length))
            odds, debt = 1.0, max(0, offer.behind - 1) * draft.token / steps
            for depth, next_odds in enumerate(offer.odds):
                if (odds := odds * next_odds) <= plain_rate * each:
                    break
                candidates.append((-odds, depth, each + debt * (not depth), one))
        candidates.sort(key=lambda candidate: candidate[:2])
        best_rate, best_count, deepest = _LEAST_GAIN * plain_rate, 0, -1
        for count, (minus_odds, depth, more, _) in enumerate(candidates[:rows], 1):
            tokens, seconds = tokens - minus_odds, seconds + more + draft.step * (depth > deepest)
            deepest = max(deepest, depth)
            if seconds <= limit and tokens / seconds > best_rate:
                best_rate, best_count = tokens / seconds, count
        depths = Counter(candidate[3] for candidate in candidates[:best_count])
        return {one: offers[one]._replace(token_ids=offers[one].token_ids[:n]) for one, n in depths.items()}

    def extend(self, plan: Plan, chosen: Mapping[Sequence, Offer], streams: list[Sequence]) -> Plan:
        """A draft model that is far behind a stream only catches up a little, and guesses nothing."""
        plain, draft = self._times.cost.seconds(work_of(plan)), self.draft_times.cost
        seconds = min(_CATCH_UP_STEPS * plain, self._longest_step(streams) - plain)
        tokens, extended = self._most_draft_tokens - len(chosen), []
        for chunk, one in zip(plan, streams, strict=True):
            token_ids, _, behind = chosen.get(one) or Offer([], [])
            if behind:
                start = len(one) - behind
                affordable = max(2, draft.tokens_within(seconds, start, behind))
                count = min(behind, affordable, 1 + tokens)
                seconds, tokens = seconds - draft.chunk(start, count), tokens - count + 1
                token_ids, draws = (token_ids, chunk.draws) if count == behind else ([], ())
                own = Chunk(one.key, start, one.token_ids[start : start + count], one.blocks.copy(), draws)
                chunk = replace(chunk, draft=own)
            extended.append(_guessing(chunk, one, token_ids) if token_ids else chunk)
        return extended

    def learn(self, sequence: Sequence, chunk: Chunk, right: int) -> None:
        self.guesses, self.accepted = self.guesses + chunk.guesses, self.accepted + right
        # The draft model is never given its own last guess.
        fed = (
            chunk.draft.position + len(chunk.draft) + min(right, max(0, chunk.guesses - 1))
            if chunk.draft
            else 0
        )
        self.guesser.learn(sequence, fed, chunk.guesses, right)

    def _longest_step(self, streams: Mapping[Sequence, int] | list[Sequence]) -> float:
        return min(one.per_token_seconds for one in streams) / self._times.margin


def _guessing(chunk: Chunk, sequence: Sequence, guesses: list[int]) -> Chunk:
    positions = range(len(sequence) + 1, len(sequence) + 1 + len(guesses))
    return replace(
        chunk,
        token_ids=[sequence.token_ids[-1], *guesses],
        blocks=sequence.blocks.copy(),
        draws=(*chunk.draws, *(Draw.at(sequence.params, sequence.choice, one) for one in positions)),
        guesses=len(guesses),
    )
