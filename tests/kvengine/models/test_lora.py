"""Adapters in one step, against PEFT."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvengine.models.loader.adapters import WEIGHTS, AdapterFiles
from kvengine.models.loader.shards import ADAPTER
from kvengine.plan import GREEDY, NO_SLOT, Chunk, StateSlots
from kvrelay.errors import StartupError
from tests.support.adapters import every_module, every_parameter, load_with_peft, save_adapter
from tests.support.models import (
    ARCHITECTURES,
    DIVISIBLE,
    FAMILIES,
    TRITON,
    edit_json,
    engine_for,
    load_reference,
    random_prompt,
    save_tiny_model,
)
from tests.support.ranks import engines_for, on_each
from tests.support.variants import crossed, long

LORA = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 24, "enable_moe_lora": True}
MODELS = {
    "llama": {},
    "mixtral": ARCHITECTURES["mixtral"],
    "qwen3-moe": ARCHITECTURES["qwen3-moe"],
    **FAMILIES,
}
KERNELS = {"cpu": {}, "torch": {"kernels": "torch"}, "triton": TRITON}


def fill_slots(engine, adapters):
    lora = engine.runner.lora
    for slot, folder in enumerate(adapters):
        lora.put(slot, AdapterFiles(folder, engine.folder, engine.spec, lora.limits).read(lora.pack)[1])


def logits_of(engine, prompts_by_slot, *, draws=3):
    """Of each one's last tokens, in one step."""
    plan = [
        Chunk(
            str(index), 0, prompt, blocks := [2 * index, 2 * index + 1], (GREEDY,) * draws,
            window_blocks=blocks, state=StateSlots(NO_SLOT, index), lora_slot=slot,
        )
        for index, (slot, prompt) in enumerate(prompts_by_slot)
    ]  # fmt: skip
    return np.array(engine.runner.forward(plan).tolist(), np.float32).reshape(len(plan), draws, -1)


def assert_as_peft(base, adapters, engines, models=()):
    prompts = [(slot, random_prompt(length)) for slot, length in [(1, 19), (NO_SLOT, 5), (0, 3), (1, 8)]]
    on_each(lambda engine: fill_slots(engine, adapters), engines)
    found = on_each(lambda engine: logits_of(engine, prompts), engines)[0]
    models = [*(models or (load_with_peft(base, one) for one in adapters)), load_reference(base)]
    with torch.no_grad():
        for (slot, prompt), own in zip(prompts, found, strict=True):
            expected, plain = (models[one](torch.tensor([prompt])).logits[0, -3:] for one in (slot, NO_SLOT))
            np.testing.assert_allclose(own, expected, atol=2e-3)
            assert slot == NO_SLOT or (expected - plain).abs().max() > 0.1


def two_adapters(base, folder):
    modules, parameters = every_module(base), every_parameter(base)
    every = {
        "target_modules": modules,
        "target_parameters": parameters,
        "rank_pattern": {"o_proj": 20, "gate_up_proj": 36, r"1\..*": 2},
        "alpha_pattern": {"k_proj": 1.5, "gate_up_proj": 1, r"gate\.weight": 4, r"0\.mlp.*": 3},
    }
    return [
        save_adapter(base, folder / "all", use_rslora=True, lora_alpha=2, **every),
        save_adapter(
            base, folder / "some", seed=1, target_modules=modules[2::2], target_parameters=parameters[::2]
        ),
    ]


@pytest.mark.parametrize(
    ("family", "kernels"),
    crossed(
        MODELS,
        KERNELS,
        quick=[
            *(("llama", one) for one in KERNELS),
            ("qwen3.5", "cpu"),
            ("qwen3-moe", "triton"),
            ("deepseek-v3", "cpu"),
            ("gemma4-small", "cpu"),
        ],
    ),
)
def test_a_mixed_step_gives_pefts_logits(tmp_path, family, kernels):
    base = save_tiny_model(tmp_path / "base", **MODELS[family])
    engine = engine_for(base, dtype="float32", **LORA, **KERNELS[kernels])
    assert_as_peft(base, two_adapters(base, tmp_path), [engine])


@pytest.mark.parametrize(
    "family", ["llama", *map(long, ["qwen3.5", "qwen3-next", "deepseek-v3", "lfm2", "gpt-oss"])]
)
def test_each_rank_takes_its_part(tmp_path, family):
    base = save_tiny_model(tmp_path / "base", **FAMILIES.get(family, DIVISIBLE))
    assert_as_peft(base, two_adapters(base, tmp_path), engines_for(base, 2, dtype="float32", **LORA))


@pytest.mark.parametrize("kernels", ["cpu", long("torch")])
def test_all_linear_and_each_experts_own_modules_both_reach_the_experts(tmp_path, kernels):
    """The second is how PEFT saved them before transformers 5. Its reference has the products added in."""
    base, apart = save_tiny_model(tmp_path / "base", **MODELS["mixtral"]), tmp_path / "apart"
    merged, tensors = load_reference(base), {}
    for layer, expert, kind in [(0, 0, "w1"), (0, 1, "w3"), *product([1], range(5), ["w1", "w2", "w3"])]:
        experts = merged.model.layers[layer].mlp.experts
        gate, up = experts.gate_up_proj.data[expert].chunk(2)
        weight, rank = {"w1": gate, "w3": up, "w2": experts.down_proj.data[expert]}[kind], 24 - 5 * expert
        a, b = torch.randn(rank, weight.shape[1]) / 5, torch.randn(len(weight), rank) / 5
        weight += (2 if kind == "w3" else 6) / rank * b @ a
        module = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{kind}"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    apart.mkdir()
    save_file(tensors, apart / WEIGHTS)
    (apart / ADAPTER).write_text(json.dumps({"lora_alpha": 6, "alpha_pattern": {"w3": 2}}))
    stacked = save_adapter(base, tmp_path / "stacked", r=24)
    engine = engine_for(base, dtype="float32", **LORA, **KERNELS[kernels])
    assert_as_peft(base, [stacked, apart], [engine], [load_with_peft(base, stacked), merged])


def test_stacks_load_as_peft_laid_them_out_before_0_19(tmp_path):
    """The second's are square, so only its config can tell."""
    base, count = save_tiny_model(tmp_path / "base", **MODELS["mixtral"], intermediate_size=36), 5
    adapters = [
        save_adapter(base, tmp_path / str(len(own)), target_modules=["q_proj"], target_parameters=own)
        for own in (["gate_up_proj", "down_proj"], ["gate_up_proj"])
    ]
    models = [load_with_peft(base, one) for one in adapters]
    for folder in adapters:
        tensors = {name: one.clone() for name, one in load_file(folder / WEIGHTS).items()}
        for of_a in [name for name in tensors if ".experts." in name and "lora_A" in name]:
            a, b = tensors[of_a], tensors[of_b := of_a.replace("lora_A", "lora_B")]
            tensors[of_a] = b.unflatten(1, (-1, count)).permute(2, 1, 0).flatten(0, 1).contiguous()
            tensors[of_b] = a.unflatten(0, (count, -1)).permute(2, 1, 0).flatten(1).contiguous()
        save_file(tensors, folder / WEIGHTS)
        edit_json(folder / ADAPTER, peft_version=None)
    engine = engine_for(base, dtype="float32", **LORA)
    with pytest.raises(StartupError, match="peft_version must name"):
        fill_slots(engine, adapters)
    edit_json(adapters[1] / ADAPTER, peft_version="0.18.1")
    assert_as_peft(base, adapters, [engine], models)


@pytest.mark.parametrize("family", ["qwen3-moe", long("llama")])
@pytest.mark.parametrize(
    "settings",
    [
        {"threads": 2},
        {"quantization": "int4"},
        long({"dtype": "float16"}),
        pytest.param(TRITON | {"deterministic": True}, marks=pytest.mark.long, id="triton"),
    ],
)
def test_other_rows_change_no_bit(tmp_path, family, settings):
    base = save_tiny_model(tmp_path / "base", **MODELS[family])
    engine, own = engine_for(base, **LORA, **settings), random_prompt(9)
    fill_slots(engine, two_adapters(base, tmp_path))
    for slot in (0, NO_SLOT):
        others = [(0, random_prompt(4)), (1, random_prompt(20))]
        [alone], among = logits_of(engine, [(slot, own)]), logits_of(engine, [*others, (slot, own)])
        assert np.array_equal(alone, among[2])
    assert np.array_equal(alone, logits_of(engine_for(base, **settings), [(NO_SLOT, own)])[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "int8"},
        pytest.param(
            TRITON | {"quantization": "fp8", "activation_quantization": "none"},
            marks=pytest.mark.long,
            id="triton",
        ),
    ],
)
def test_over_quantised_weights_it_matches_the_oracle(tmp_path, settings):
    base = save_tiny_model(tmp_path / "base", **MODELS["qwen3-moe"])
    adapters, prompts, found = (
        two_adapters(base, tmp_path),
        [(0, random_prompt(9)), (1, random_prompt(5))],
        [],
    )
    for own in (settings, {"kernels": "torch", "quantization": settings["quantization"]}):
        fill_slots(engine := engine_for(base, dtype="float32", **LORA, **own), adapters)
        found.append(logits_of(engine, prompts))
    np.testing.assert_allclose(*found, atol=0.05)


@pytest.mark.parametrize("family", ["llama", long("qwen3-moe")])
def test_a_replayed_graph_reads_each_steps_own_adapters(tmp_path, family):
    base = save_tiny_model(tmp_path / "base", **MODELS[family])
    engine, adapters = engine_for(base, dtype="float32", **LORA, **TRITON), two_adapters(base, tmp_path)
    fill_slots(engine, adapters)
    fill_slots(oracle := engine_for(base, dtype="float32", kernels="torch", **LORA), adapters)
    for slots in ([0, 1, NO_SLOT], [1, 1, 0], [NO_SLOT] * 3):
        plan = [Chunk(str(i), 0, [7], [i], (GREEDY,), lora_slot=slot) for i, slot in enumerate(slots)]
        logits = engine.runner.forward(plan)
        assert logits.data_ptr() == engine.runner._graph_logits.data_ptr()
        torch.testing.assert_close(
            logits.cpu(), oracle.runner.forward([*map(replace, plan)]), atol=2e-3, rtol=0
        )
