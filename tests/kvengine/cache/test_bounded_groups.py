"""What windows, latents and state cost, in published shapes."""

import json
from dataclasses import replace

import pytest
import torch

from kvengine.cache.limits import Limits
from kvengine.cache.sizing import Budget, Needs
from kvengine.models.config import read_config
from kvengine.models.spec import spec_of
from kvengine.plan import Sampled
from kvengine.sampling.params import Sampling
from kvengine.sequence import Sequence
from kvrelay.errors import StartupError
from kvrelay.settings import Settings
from kvtransfer.transfer import IncomingTransfer, regions
from kvworker.roles import scheduler_for

GIB = 1 << 30


def geometries(folder, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return [group.geometry(torch.bfloat16) for group in spec_of(read_config(folder)).cache_groups()]


def run(scheduler, sequence):
    """Yields after each step."""
    scheduler.add(sequence)
    while plan := scheduler.schedule().plan:
        scheduler.apply(Sampled([[1] * len(chunk.draws) for chunk in plan]))
        yield


def request(key, prompt, max_tokens):
    return Sequence(key, list(prompt), len(prompt), Sampling(max_tokens=max_tokens, seed=0))


@pytest.mark.parametrize("window", [128, 1024])
def test_at_32_000_tokens_a_window_holds_and_sends_only_itself(window):
    scheduler = scheduler_for("prefill", Limits(16, 2100, 1, 2048, bounded_blocks=400, window=window))
    windows, sequence = scheduler.cache.bounded, request("long", range(32_000), 40)
    held = [16 * windows.pool.used for _ in run(scheduler, sequence) if not sequence.finished]
    assert window <= min(held) <= max(held) <= window + 16
    assert [len(windows.tokens_to_send(length)) for length in (32_000, 32_015)] == [window, window + 15]


def test_a_prompt_cancelled_with_two_steps_in_flight_does_not_exhaust_the_windows():
    limits = Limits(16, 2000, 2, 512, window=32)
    limits = replace(limits, bounded_blocks=2 * limits.blocks_per_place + limits.blocks_for_prompts)
    scheduler = scheduler_for("prefill", limits)
    scheduler.add(request("cancelled", range(4000), 1))
    assert [len(scheduler.schedule().plan[0]) for _ in range(2)] == [512, 512]
    scheduler.remove("cancelled")
    scheduler.add(waiting := request("next", range(1, 4000), 1))
    scheduler.apply(Sampled([[]]))
    assert not scheduler.schedule().plan
    scheduler.apply(Sampled([[]]))
    while plan := scheduler.schedule().plan:
        scheduler.apply(Sampled([[1] * len(chunk.draws) for chunk in plan]))
    assert waiting.finished
    assert not scheduler.cache.bounded.pool.used


def test_a_long_prompt_leaves_other_conversations_their_windows():
    scheduler = scheduler_for("prefill", Limits(16, 4000, 2, 64, bounded_blocks=48, window=128))
    list(run(scheduler, chat := request("chat", range(500), 30)))
    list(run(scheduler, request("long", range(1, 30_000), 1)))
    assert scheduler.cache.longest_hit(request("next", [*chat.token_ids, 7], 1)).end == 529 // 16


def test_a_shared_prefix_gets_a_checkpoint_from_its_second_use():
    scheduler, hits = scheduler_for("prefill", Limits(16, 400, 2, 512, bounded_blocks=8)), []
    for ending in range(3):
        sequence = request(str(ending), [*range(1000), *[ending] * 200], 1)
        hits.append(16 * scheduler.cache.longest_hit(sequence).end)
        assert len(list(run(scheduler, sequence))) == -(
            -(1200 - hits[-1]) // 512
        )  # A checkpoint costs no step.
    assert hits == [0, 0, 992]


def test_a_latent_layer_stores_576_values_a_token(tmp_path):
    [latents] = geometries(tmp_path, "deepseek_v3")
    assert latents.token_bytes == 61 * 576 * 2


def test_state_is_cut_by_head_to_fit_a_piece(tmp_path):
    _, state = geometries(tmp_path, "qwen3_5_text")
    assert state.token_bytes == 24 * (32 * 128 * 128 + 3 * 8192) * 4
    transfer = IncomingTransfer(state, range(99, 100))
    for region in regions(state, transfer.tokens, 1 << 20):
        assert state.wire_bytes(region) <= 1 << 20
        transfer.accept(region, state.wire_bytes(region))
    transfer.end_of_stream()


def fitted(memory, **settings):
    wanted, needs = Limits(16, 0, settings.get("max_num_seqs", 256), 8192), Needs(18 * GIB, 1 << 19, 50 << 20)
    return Budget.of_gpu(memory, 1, 1).fit(Settings(model="m", **settings), wanted, {1: needs}, 1, 0)


@pytest.mark.parametrize(
    "settings", [{}, {"max_num_seqs": 1024}, {"max_model_len": 100_000}, {"num_kv_blocks": 6000}]
)
@pytest.mark.parametrize("memory", [24 * GIB, 80 * GIB])
def test_both_pools_fit_and_every_place_has_its_state(memory, settings):
    limits = fitted(memory, **settings)
    assert (limits.num_blocks << 19) + limits.bounded_blocks * (50 << 20) <= memory - 19.5 * GIB
    assert limits.bounded_blocks > 1.5 * limits.max_sequences > 15
    assert limits.num_blocks * 16 >= settings.get("max_model_len", 1)


def test_no_room_for_one_sequences_state_is_refused():
    with pytest.raises(StartupError, match="too little memory"):
        fitted(int(19.6 * GIB))
