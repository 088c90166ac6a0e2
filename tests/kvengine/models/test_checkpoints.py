"""transformers decides what a folder means: each gives its logits and tokens, or is refused by name."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from kvctl.processes.model_files import locate_model
from kvrelay.errors import StartupError
from kvrelay.settings import Settings
from router.text.model_text import ModelText
from tests.support.kv import run_in_chunks
from tests.support.models import (
    ARCHITECTURES,
    edit_json,
    engine_for,
    load_reference,
    random_prompt,
    save_shards,
    save_tiny_model,
    take_tensors,
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PROMPT, TEXT = random_prompt(30), " a é\n漢 <s> 12"
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "default", "partial_rotary_factor": 0.5},
    {"rope_type": "linear", "factor": 2.0},
    ARCHITECTURES["llama3"]["rope_parameters"],
    YARN,
    YARN | {"attention_factor": 1.3, "beta_fast": 8.0, "truncate": False},
]
TYINGS = ["untied", "embedding alone", "head alone", "equal", "different"]
LAYOUTS = ["whole", "shards", "stale index", "stale shards", "short index", "repeated", "chosen"]
TOKENIZERS = ["PreTrainedTokenizerFast", "LlamaTokenizerFast", "LlamaTokenizer", "Qwen2Tokenizer", None]
# What a refusal must name, and the change to the config that earns it.
REFUSED = {
    "'dynamic'": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "partial_rotary_factor": {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    "is_causal": {"is_causal": False},
    "per_layer_config": {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}},
    "'chunked_attention'": {"layer_types": ["chunked_attention"] * 2, "attention_chunk_size": 8},
    "no model.layers.0.mlp.[a-z]+_proj.bias": {"mlp_bias": True},
    "weights.bin": {"transformers_weights": "weights.bin"},
}


@pytest.fixture(scope="module")
def copy_of(tmp_path_factory):
    originals = {}

    def copy(name):
        if name not in originals:
            config = ARCHITECTURES[name] | {"tie_word_embeddings": False, "head_dim": 12}
            originals[name] = save_tiny_model(tmp_path_factory.mktemp(name), **config)
        return shutil.copytree(originals[name], tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)

    return copy


def tie(folder, tensors, tying):
    edit_json(folder / "config.json", tie_word_embeddings=tying != "untied")
    if tying == "equal":
        tensors[HEAD] = tensors[EMBEDDING].clone()
    tensors.pop({"embedding alone": HEAD, "head alone": EMBEDDING}.get(tying), None)
    return tensors


def lay_out(folder, tensors, layout):
    items, others = [*tensors.items()], {name: -one for name, one in tensors.items()}
    shards = {"a.safetensors": dict(items[::2]), "b.safetensors": dict(items[1::2])}
    if layout == "repeated":
        shards["a.safetensors"][items[1][0]] = others[items[1][0]]
    if layout in ("shards", "short index", "repeated"):
        save_shards(folder, shards)
    elif layout == "chosen":
        save_shards(folder, shards, "mine.safetensors.index.json")
        save_shards(folder, {"model.safetensors": others}, index=None)
        edit_json(folder / "config.json", transformers_weights="mine.safetensors.index.json")
    else:
        save_shards(folder, {"model.safetensors": tensors}, index=None)
    if layout.startswith("stale"):
        save_shards(folder, {"old.safetensors": others})
    if layout == "stale index":
        (folder / "old.safetensors").unlink()
    if layout == "short index":
        files = {items[0][0]: "a.safetensors", items[1][0]: "b.safetensors"}
        edit_json(folder / "model.safetensors.index.json", weight_map=files)


def assert_matches_transformers(folder):
    locate_model(Settings(model=str(folder)))
    engine = engine_for(folder, kv_cache_dtype="float32", kernels="torch")
    with torch.no_grad():
        expected = load_reference(folder)(torch.tensor([PROMPT])).logits[0]
    np.testing.assert_allclose(run_in_chunks(engine, [PROMPT], 30)[0], expected, atol=2e-3)
    return engine


@pytest.mark.parametrize("seed", range(len(TYINGS) * len(LAYOUTS)))
def test_any_layout_and_config_matches_transformers(copy_of, seed):
    """The seeds cover each pair of a tying and a layout, and draw the rest."""
    rng = random.Random(seed)
    folder = copy_of(rng.choice([*ARCHITECTURES]))
    config, rope = json.loads((folder / "config.json").read_text()), {"rope_theta": 1e4} | rng.choice(ROPES)
    del config["rope_parameters"]
    as_of_old = {"rope_theta": rope["rope_theta"], "rope_scaling": rope | {"type": rope["rope_type"]}}
    config |= rng.choice([{"rope_parameters": rope}, as_of_old])
    config |= {
        "dtype": rng.choice(["float32", "bfloat16", None]),
        "hidden_act": rng.choice(["silu", "swish"]),
    }
    # A bias that the config does not call for is left out.
    config |= {name: False for name in ("attention_bias", "mlp_bias") if rng.random() < 0.3}
    (folder / "config.json").write_text(json.dumps(config))
    dtypes = rng.sample(FLOATS, rng.choice([1, 1, 3]))
    tensors = {name: one.to(rng.choice(dtypes)) for name, one in take_tensors(folder).items()}
    lay_out(folder, tie(folder, tensors, TYINGS[seed % len(TYINGS)]), LAYOUTS[seed // len(TYINGS)])
    edit_json(folder / "tokenizer_config.json", tokenizer_class=rng.choice(TOKENIZERS))

    assert_matches_transformers(folder)
    text, as_written = (
        ModelText(folder, Settings(model="any")),
        Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    ids = text.encode(TEXT, 100, add_special_tokens=True)
    assert (ids, text.decode(ids)) == (as_written.encode(TEXT).ids, f"<s>{TEXT}")


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_not_match_is_refused_by_name_before_a_worker_and_by_one(copy_of, name):
    edit_json((folder := copy_of("llama2")) / "config.json", **REFUSED[name])
    with pytest.raises(StartupError, match=name):
        locate_model(Settings(model=str(folder)))
    with pytest.raises(StartupError, match=name):
        engine_for(folder)


def test_an_adapter_is_refused(copy_of):
    ((folder := copy_of("llama2")) / "adapter_config.json").write_text("{}")
    with pytest.raises(StartupError, match="is an adapter; serve its base model"):
        locate_model(Settings(model=str(folder)))


def test_a_tied_pair_is_one_model_however_it_is_stored(copy_of):
    ids = set()
    for tying in ("embedding alone", "head alone", "equal"):
        tensors = take_tensors(folder := copy_of("llama2"))
        lay_out(folder, tie(folder, tensors | {HEAD: tensors[EMBEDDING].clone()}, tying), "whole")
        ids.add(engine_for(folder).weights_id)
    assert len(ids) == 1


def test_mistral_with_layer_types_has_a_window_in_only_those_layers(copy_of):
    folder = copy_of("mistral")
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    assert_matches_transformers(folder)


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({"max_position_embeddings": 64, "rope_parameters": YARN}, 256),
        ({"max_position_embeddings": 64, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, 256),
        ({"max_position_embeddings": 256, "rope_parameters": YARN}, 256),
        ({"sliding_window": 40}, 40),  # Past it, transformers' cache and its attention disagree.
    ],
)
def test_the_context_is_what_the_config_reaches(copy_of, config, limit):
    edit_json((folder := copy_of("llama2")) / "config.json", **config)
    assert assert_matches_transformers(folder).max_sequence_tokens == limit


def test_what_is_left_out_is_named(copy_of, caplog):
    edit_json((folder := copy_of("biased-llama")) / "config.json", mlp_bias=False)
    edit_json(folder / "generation_config.json", suppress_tokens=[3], num_beams=1, do_sample=True)
    engine_for(folder, kernels="torch")
    ModelText(folder, Settings(model="any"))
    assert "6 tensor(s), such as model.layers.0.mlp.down_proj.bias" in caplog.text
    assert "sets suppress_tokens, which" in caplog.text
