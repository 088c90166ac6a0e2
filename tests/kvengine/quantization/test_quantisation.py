"""Quantised weights and KV on the CPU back end, and the checkpoints that hold such weights."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvctl.processes.model_files import locate_model
from kvengine.backends.cpu.backend import CpuBackend
from kvengine.backends.oracle.attention import to_rows
from kvengine.hardware import Hardware, has_fp8_activations
from kvengine.models.layers.linear import alike
from kvengine.models.spec import KV_DTYPES
from kvengine.quantization.formats import format_of
from kvengine.quantization.matrices import quantise
from kvengine.quantization.unpacking import unpack
from kvrelay.errors import StartupError
from kvrelay.settings import Settings
from tests.support.kv import run_in_chunks
from tests.support.models import ARCHITECTURES, engine_for, random_prompt, save_tiny_model
from tests.support.published import FORMATS, SHAPE, compressed, save_published, words
from tests.support.ranks import engines_for, on_each

PROMPTS = [random_prompt(50), random_prompt(17)]


def logits_of(engine):
    return run_in_chunks(engine, PROMPTS, 30)[0]


@pytest.mark.parametrize(("kind", "most"), [("fp8", 0.028), ("int8", 0.009), ("int4", 0.075)])
def test_rounding_errs_little_and_ignores_a_rows_neighbours(kind, most):
    weight = torch.randn(700, 300, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2] = 0, 3, weight[2] * 1e-12
    whole = quantise(weight, kind).float()
    assert (whole - weight).std() < most
    torch.testing.assert_close(whole[:3], weight[:3], atol=1e-6, rtol=2e-3)
    assert torch.equal(quantise(weight[650:], kind).float(), whole[650:])


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (70, 1500)])
def test_products_match_float64_and_ignore_their_batch(kind, outputs, inputs):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(131, inputs)
    weight[0], x[4], x[5] = 1, 0, 1  # The last pair gives the largest sums that there can be.
    matrix = CpuBackend().matrix(weight := quantise(weight, kind), bias)
    whole = matrix.multiply(x.numpy())
    np.testing.assert_allclose(whole, x.double() @ weight.float().double().T + bias, atol=3e-4 * inputs**0.5)
    for rows in range(19):
        assert np.array_equal(matrix.multiply(x[3 : 3 + rows].numpy()), whole[3 : 3 + rows])


@pytest.mark.parametrize(
    ("architecture", "quantization", "kv"),
    [
        ("qwen2", "fp8", "int8"),
        ("llama3", "int8", "fp8"),
        ("biased-llama", "int4", "int8"),
        ("mixtral", "int4", "fp8"),
    ],
)
def test_logits_match_the_oracle_and_are_the_same_bits_in_any_batch(tmp_path, architecture, quantization, kv):
    folder = save_tiny_model(tmp_path, **ARCHITECTURES[architecture])
    settings = {"quantization": quantization, "kv_cache_dtype": kv}
    logits, stored = run_in_chunks(engine_for(folder, **settings), PROMPTS[:1], 1)
    # A key or value that is near the middle of two codes may take either.
    errors = abs(logits - logits_of(engine_for(folder, kernels="torch", **settings)))
    assert np.median(errors) < 0.01 * logits.std()
    for most, block_size in [(200, 16), (7, 5), (20, 24)]:
        other = run_in_chunks(engine_for(folder, block_size=block_size, **settings), PROMPTS, most)
        assert np.array_equal(other[0], logits)
        assert other[1] == stored


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_kv_is_rounded_as_torch_rounds(tiny, name):
    def first_layer(kv_cache_dtype):
        kv = run_in_chunks(engine_for(tiny, kv_cache_dtype=kv_cache_dtype), [random_prompt(400)], 500)[1]
        return torch.frombuffer(bytearray(kv[: len(kv) // 2]), dtype=torch.uint8)

    exact = first_layer("float32").view(torch.float32).view(-1, 12)
    assert torch.equal(first_layer(name), to_rows(exact, KV_DTYPES[name]).flatten())


def test_the_memory_saved_holds_more_kv_and_each_choice_has_its_own_kv_id(tmp_path):
    folder = save_tiny_model(tmp_path, head_dim=64)
    choices = [{"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "fp8"}, {"quantization": "int8"}]
    engines = plain, *small, int8, int4 = [
        engine_for(folder, num_kv_blocks=None, memory_bytes=716 << 20, **choice)
        for choice in ({}, *choices, {"quantization": "int4"})
    ]
    for engine in small:
        assert engine.limits.num_blocks >= 1.8 * plain.limits.num_blocks
        assert engine.runner.cache.geometry.token_bytes <= 0.56 * plain.runner.cache.geometry.token_bytes
    assert plain.limits.num_blocks < int8.limits.num_blocks < int4.limits.num_blocks
    assert len({engine.kv_id for engine in engines}) == len(engines)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("original"), **SHAPE)


@pytest.mark.parametrize("name", FORMATS)
def test_a_published_checkpoint_gives_the_logits_of_its_weights_at_any_width(original, tmp_path, name):
    published, twin = save_published(original, tmp_path, name)
    expected = logits_of(engine_for(twin, kv_cache_dtype="float32"))
    narrow, wide = (engines_for(published, width, kv_cache_dtype="float32") for width in (1, 2))
    for ranks in (narrow, wide):
        np.testing.assert_allclose(on_each(logits_of, ranks)[0], expected, atol=0.01, equal_nan=False)
    assert narrow[0].kv_id == wide[0].kv_id


@pytest.mark.parametrize("kind", ["fp8", "int8", "int4"])
def test_weights_are_rounded_alike_at_any_width(tiny, kind):
    narrow, wide = (
        on_each(logits_of, engines_for(tiny, width, kv_cache_dtype="float32", quantization=kind))[0]
        for width in (1, 2)
    )
    np.testing.assert_allclose(wide, narrow, atol=0.003, equal_nan=False)


@pytest.mark.parametrize(
    ("promise", "name"),
    [({"symmetric": False}, "weight_zero_point"), ({"actorder": "group"}, "weight_g_idx")],
)
def test_a_tensor_that_the_config_calls_for_must_be_there(original, tmp_path, promise, name):
    path = save_published(original, tmp_path, "w8a8")[0] / "config.json"
    config = {"quantization_config": compressed("int", type="int", num_bits=8, **promise)}
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(StartupError, match=f"has no .*q_proj.{name}"):
        engine_for(path.parent)


def test_fp8_activations_change_only_the_numerics_and_need_fp8_weights(tiny, caplog):
    plain, rounded = (
        engine_for(tiny, kernels="torch", quantization="fp8", activation_quantization=choice)
        for choice in ("auto", "fp8")
    )
    assert plain.kv_id == rounded.kv_id
    assert plain.numerics_id != rounded.numerics_id
    assert 0.01 < (logits_of(rounded) - logits_of(plain)).std() / logits_of(plain).std() < 0.3
    with pytest.raises(StartupError, match="needs FP8 weights"):
        engine_for(tiny, quantization="int8", activation_quantization="fp8")
    assert not caplog.messages
    on_cpu = engine_for(tiny, quantization="fp8", activation_quantization="fp8")
    assert caplog.messages == ["cpu has no FP8 tensor cores, so FP8 weights are widened as they are read"]
    assert on_cpu.numerics_id == engine_for(tiny, quantization="fp8").numerics_id


@pytest.mark.parametrize(
    ("capability", "inputs", "choice", "expected"),
    [
        ((9, 0), {"type": "float", "num_bits": 8}, "auto", True),
        ((8, 9), {"type": "float", "num_bits": 8}, "auto", True),
        ((8, 0), {"type": "float", "num_bits": 8}, "auto", False),
        ((9, 0), {"type": "float", "num_bits": 8}, "none", False),
        ((9, 0), None, "auto", False),
        ((9, 0), None, "fp8", True),
    ],
)
def test_a_gpu_rounds_activations_if_it_can_and_the_checkpoint_was_made_for_that(
    capability, inputs, choice, expected
):
    config = compressed("float", type="float", num_bits=8)
    config["config_groups"]["group_0"]["input_activations"] = inputs
    weights = SimpleNamespace(kind="fp8", suits_fp8_activations=format_of(config).fp8_activations)
    gpu = Hardware(SimpleNamespace(is_gpu=True, capability=capability), "triton", "a GPU", 1)
    assert (
        has_fp8_activations(gpu, Settings(model="any", activation_quantization=choice), weights) == expected
    )


def test_a_gptq_zero_of_nothing_leaves_its_neighbour_as_it_was():
    zeros = torch.tensor([[3, 0, 9, 0, 0, 15, 8, 0]])
    tensors = {
        "qweight": torch.zeros(4, 8, dtype=torch.int32),
        "qzeros": words(zeros, 4) - 0x11111111,
        "scales": torch.ones(1, 8),
    }
    form = format_of({"quant_method": "gptq", "bits": 4, "group_size": 32})
    assert unpack(form, (8, 32), tensors, tensors.get).zeros.tolist() == zeros.T.tolist()


def test_experts_that_are_not_quantised_alike_are_refused():
    weight = torch.randn(16, 32)
    with pytest.raises(StartupError, match="only some of a layer's experts"):
        list(alike([(weight, quantise(weight, "int8")), (weight, weight)]))


def test_a_quantised_checkpoint_is_not_quantised_again(original, tmp_path):
    settings = Settings(model=str(save_published(original, tmp_path, "awq")[0]), quantization="int8")
    with pytest.raises(StartupError, match="already quantised, to int4; leave --quantization out"):
        locate_model(settings)


def test_published_experts_load_unless_their_columns_are_out_of_order(tmp_path):
    experts = ARCHITECTURES["qwen3-moe"] | {"moe_intermediate_size": 128, "num_experts": 4}
    original = save_tiny_model(tmp_path / "original", **SHAPE | experts)
    got, expected = (
        logits_of(engine_for(folder, kv_cache_dtype="float32"))
        for folder in save_published(original, tmp_path / "awq", "awq")
    )
    np.testing.assert_allclose(got, expected, atol=0.01, equal_nan=False)
    with pytest.raises(StartupError, match="experts are not supported with activation order"):
        locate_model(
            Settings(model=str(save_published(original, tmp_path / "gptq", "gptq, activation order")[0]))
        )


@pytest.mark.parametrize(("size", "usable"), [(384, "1"), (256, "1, 2, 4"), (768, "1, 2")])
def test_a_width_that_would_cut_experts_groups_is_refused_from_the_config(tmp_path, size, usable):
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "moe_intermediate_size": size}
    config |= {"num_attention_heads": 4, "quantization_config": FORMATS["fp8 by block"][1]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    message = "has no model.safetensors" if "4" in usable else f"cuts .* groups of 128; .* work: {usable}$"
    with pytest.raises(StartupError, match=message):
        locate_model(Settings(model=str(tmp_path), tensor_parallel_size=4))


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("qweight", lambda one: one[:-1], r"q_proj.qweight .* \(15, 128\); the config says \(16, 128\)"),
        ("scales", lambda one: one[:1], r"shape \(128, 1\); the config says \(128, 2\)"),
        ("scales", lambda one: one.to(torch.uint8), "q_proj.scales .* is U8, not a float"),
        ("g_idx", lambda one: one + 1, "g_idx does not put 128 inputs in 2 groups"),
        ("g_idx", lambda one: one.flip(0), "q_proj.weight with .* not quantised alike"),
        ("qzeros", lambda one: one ^ 1, None),
    ],
)
def test_a_changed_tensor_is_refused_or_changes_the_kv_id(original, tmp_path, part, change, message):
    folder, name = save_published(original, tmp_path, "gptq")[0], f"model.layers.0.self_attn.q_proj.{part}"
    before, tensors = engine_for(folder).kv_id, load_file(folder / "model.safetensors")
    save_file(tensors | {name: change(tensors[name]).clone()}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    if message:
        with pytest.raises(StartupError, match=message):
            engine_for(folder)
    else:
        assert engine_for(folder).kv_id != before


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported; these are: awq, "),
        ({"bits": 4}, "has no quant_method"),
        ({"quant_method": "awq", "version": "gemv"}, "'awq' is not supported with version 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "'gptq' is not supported with bits 3, only 4 or 8"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "groups of 16"),
        (compressed("mxfp4-pack", type="float", num_bits=4), "'mxfp4-pack-quantized'"),
    ],
)
def test_other_formats_are_refused_by_name(config, message):
    with pytest.raises(StartupError, match=message):
        format_of(config)
