"""Checkpoints of the families in `FAMILIES`, as they are published, and the bits that their kernels give."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from kvctl.processes.model_files import locate_model
from kvengine.models.config import read_config, shape_of
from kvrelay.errors import StartupError
from kvrelay.settings import Settings
from kvrelay.vocabulary import eos_token_ids
from tests.support.kv import run_in_chunks
from tests.support.models import (
    EOS,
    FAMILIES,
    TRITON,
    engine_for,
    load_reference,
    random_prompt,
    save_tiny_model,
)
from tests.support.variants import crossed, long

ORACLE = {"kernels": "torch", "dtype": "float32"}
PROMPTS = [random_prompt(70), random_prompt(9), random_prompt(33)]
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "qwen3.5-moe": (
        "qwen3_5_moe",
        {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72},
    ),
    "gemma3": ("gemma3", _VISION | {"image_size": 224}),
    "gemma4-small": (
        "gemma4",
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "ministral3": ("mistral3", _VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 56}),
}


def logits(folder, most=32, **settings):
    return run_in_chunks(engine_for(folder, **settings), PROMPTS, most)[0]


def wrapped(tmp_path, family, **saving):
    """A checkpoint with a vision tower, and the text model that it holds."""
    text, (model_type, vision) = (
        load_reference(save_tiny_model(tmp_path / "text", **FAMILIES[family])),
        WRAPPERS[family],
    )
    tied = text.config.tie_word_embeddings
    config = AutoConfig.for_model(
        model_type, text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=tied
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder := tmp_path / "whole", **saving)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((tmp_path / "text" / name).read_bytes())
    return folder, text


@pytest.mark.parametrize(
    ("family", "as_published"),
    crossed(WRAPPERS, (True, False), quick=[(one, one != "qwen3.5-moe") for one in WRAPPERS]),
)
def test_a_checkpoint_with_a_vision_tower_loads_as_its_text_model(tmp_path, caplog, family, as_published):
    folder, text = wrapped(tmp_path, family, save_original_format=as_published)
    (folder / "generation_config.json").unlink()
    assert locate_model(Settings(model=str(folder))) == folder
    expected = text(torch.tensor(PROMPTS[:1])).logits[0].detach()
    np.testing.assert_allclose(logits(folder, **ORACLE), expected, atol=5e-4)
    assert eos_token_ids(folder) == [EOS]
    assert "has no place" not in caplog.text


def test_overrides_reach_a_wrapped_text_model_either_way(tmp_path):
    config = {"model_type": "qwen3_5", "text_config": {"num_hidden_layers": 4, "max_position_embeddings": 99}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for overrides in ({"max_position_embeddings": 7}, {"text_config": {"max_position_embeddings": 7}}):
        shape = shape_of(read_config(tmp_path, overrides))
        assert (shape.layers, shape.max_positions) == (4, 7)


def test_kimi_k2_is_read_as_deepseek_v3(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k2", "num_attention_heads": 64}))
    assert shape_of(read_config(tmp_path)).mixers[0].head_size == 576


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "deepseek_v32"}, "deepseek_v32"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, "index_topk"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "n_group 7"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "is_causal"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 30}, "num_kv_shared_layers"),
        ({"model_type": "qwen3_5_text", "linear_value_head_dim": 24}, "linear_value_head_dim"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"model_type": "minimax_m2", "use_qk_norm": False}, "use_qk_norm is False"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"model_type": "lfm2", "full_attn_idxs": []}, "no layer of full attention"),
        ({"model_type": "gemma3_text", "sliding_window": -5}, "sliding_window is -5"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 0}, "linear_num_key_heads is 0"),
    ],
)
def test_a_variant_that_is_not_supported_is_refused_by_name(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        shape_of(read_config(tmp_path))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(
            (one, {})
            for one in ("qwen3-next", "lfm2", "gemma4-small", "gpt-oss", "deepseek-v3", "minimax-m2")
        ),
        *(long(one, {"quantization": kind}) for one in FAMILIES for kind in ("int8", "fp8")),
        *(
            long(one, {"kv_cache_dtype": kind})
            for one in ("gemma4-moe", "deepseek-v3")
            for kind in ("int8", "fp8")
        ),
        long("deepseek-v3", {"block_size": 5}),
        long("gemma3", {"block_size": 24}),
    ],
    ids=str,
)
def test_no_chunking_changes_a_bit_and_the_oracle_agrees(tmp_path, family, settings):
    folder, settings = save_tiny_model(tmp_path, **FAMILIES[family]), settings | {"max_num_seqs": 16}
    alone, *others = (logits(folder, most, **settings) for most in (1, 6, 40))
    assert all(np.array_equal(alone, other) for other in others)
    errors = np.linalg.norm(alone - logits(folder, kernels="torch", **settings), axis=1) / np.linalg.norm(
        alone, axis=1
    )
    assert (
        np.median(errors) < 0.01
    )  # A value between two codes, or a token between two experts, may take either.


@pytest.mark.long
@pytest.mark.parametrize(("family", "kv"), [("qwen3.5", "auto"), ("deepseek-v3", "fp8"), ("gpt-oss", "int8")])
def test_nor_in_triton_under_deterministic(tmp_path, monkeypatch, family, kv):
    def in_order(a, b, dtype=None):
        """The interpreter multiplies by BLAS, whose bits, unlike a GPU's, depend on a row's place."""
        return np.einsum("...ik,...kj->...ij", *(np.ascontiguousarray(one, dtype) for one in (a, b)))

    monkeypatch.setattr(np, "matmul", in_order)
    folder = save_tiny_model(tmp_path, **FAMILIES[family])
    settings = {"kv_cache_dtype": kv, "dtype": "float32"}
    first, second = (logits(folder, most, deterministic=True, **TRITON, **settings) for most in (20, 70))
    assert np.array_equal(first, second)
    errors = np.linalg.norm(first - logits(folder, kernels="torch", **settings), axis=1) / np.linalg.norm(
        first, axis=1
    )
    assert np.median(errors) < 0.01


def test_a_draft_model_may_have_windows_but_no_state(tiny, tmp_path):
    windowed, recurrent = (save_tiny_model(tmp_path / one, **FAMILIES[one]) for one in ("gemma3", "lfm2"))
    assert len(engine_for(tiny, speculative=str(windowed)).drafter.runner.caches) == 2
    with pytest.raises(StartupError, match="recurrent layers"):
        engine_for(tiny, speculative=str(recurrent))
