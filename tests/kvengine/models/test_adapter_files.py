"""Which adapters are refused, and what their ids depend on."""

import json
import shutil
from functools import partial

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from kvengine.models.config import read_config, shape_of
from kvengine.models.loader.adapters import WEIGHTS, AdapterFiles
from kvengine.models.loader.lora_targets import AdapterLimits
from kvengine.models.loader.shards import ADAPTER
from kvrelay.errors import StartupError
from kvworker.lora.files import folder_of, locate
from tests.support.adapters import save_adapter
from tests.support.hub import mock_hub
from tests.support.models import FAMILIES, edit_json, save_tiny_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    return save_adapter(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def id_of(folder, base, *, covers_experts=False):
    files = AdapterFiles(folder, base, shape_of(read_config(base)), AdapterLimits(16, covers_experts))
    return files.read(dict)[0]


def edit_tensors(folder, changes):
    tensors = {name: one.clone() for name, one in load_file(folder / WEIGHTS).items()} | changes
    save_file({name: one for name, one in tensors.items() if one is not None}, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"r": 17}, "has rank 17, above --max-lora-rank 16"),
        ({"rank_pattern": {"v_proj": 32}}, "has rank 32"),
        ({"modules_to_save": ["embed_tokens"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trained tokens"),
    ],
)
def test_what_peft_saves_and_we_lack_is_named(tiny, tmp_path, config, cause):
    with pytest.raises(StartupError, match=cause):
        id_of(save_adapter(tiny, tmp_path, **config), tiny)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda one: (one / WEIGHTS).rename(one / "adapter_model.bin"), "is a pickle"),
        (lambda one: (one / WEIGHTS).write_bytes((one / WEIGHTS).read_bytes()[:-9]), "cannot read"),
        (lambda one: (one / ADAPTER).unlink(), f"has no {ADAPTER}"),
        (lambda one: (one / ADAPTER).write_text("[1]"), "cannot read"),
        (lambda one: edit_json(one / ADAPTER, peft_type="IA3"), "only LORA"),
        (lambda one: edit_json(one / ADAPTER, init_lora_weights="pissa"), "changes the base model"),
        (lambda one: edit_json(one / ADAPTER, use_something_new=True), "use_something_new"),
        (lambda one: edit_json(one / ADAPTER, lora_alpha="much"), "lora_alpha"),
        (lambda one: edit_tensors(one, {f"{Q}.lora_B.weight": None}), "only one of lora_A and lora_B"),
        (lambda one: edit_tensors(one, {f"{Q}.base_layer.bias": torch.ones(72)}), "base_layer.bias"),
        (lambda one: edit_tensors(one, {f"{Q}.lora_B.weight": torch.ones(72, 4) / 0}), "NaN or infinity"),
        (
            lambda one: edit_tensors(one, {"base_model.model.lm_head.weight": torch.ones(300, 72)}),
            "300 tokens",
        ),
        (
            lambda one: (one / "tokenizer.json").write_text(
                '{"added_tokens": [{"id": 258, "content": "<t>"}]}'
            ),
            "adds tokens, such as '<t>'",
        ),
    ],
)
def test_a_bad_folder_is_refused_by_its_cause(tiny, adapter, damage, cause):
    damage(adapter)
    with pytest.raises(StartupError, match=cause):
        id_of(adapter, tiny)


@pytest.mark.parametrize("shape", [{"hidden_size": 48}, {"num_hidden_layers": 1}])
def test_one_for_another_base_is_refused(saved, tmp_path, shape):
    with pytest.raises(StartupError, match="is for another base model"):
        id_of(saved, save_tiny_model(tmp_path, **shape))


def test_a_saved_embedding_must_be_the_models_own(tiny, tmp_path):
    def check():
        AdapterFiles(tmp_path, tiny, shape_of(read_config(tiny)), AdapterLimits(16)).check_copies()

    save_adapter(tiny, tmp_path, target_modules=["embed_tokens", "lm_head"])
    check()
    trained = load_file(tmp_path / WEIGHTS)[
        name := "base_model.model.model.embed_tokens.base_layer.weight"
    ].clone()
    trained[260] += 0.01
    edit_tensors(tmp_path, {name: trained})
    with pytest.raises(StartupError, match=r"has its own model.embed_tokens"):
        check()


def test_one_for_routed_experts_needs_room_and_the_same_experts(tmp_path):
    family = FAMILIES["minimax-m2"]
    base, other = save_tiny_model(tmp_path / "base", **family), tmp_path / "other"
    id_of(adapter := save_adapter(base, tmp_path / "fits", r=16), base, covers_experts=True)
    with pytest.raises(StartupError, match="needs --enable-moe-lora"):
        id_of(adapter, base)
    with pytest.raises(StartupError, match="has rank 17 for each half of gate_up_proj"):
        id_of(
            save_adapter(base, tmp_path / "wide", r=17, target_modules=["w1", "w3"]),
            base,
            covers_experts=True,
        )
    for change in ({"intermediate_size": 64}, {"num_local_experts": 4}):
        with pytest.raises(StartupError, match="is for another base model"):
            id_of(adapter, save_tiny_model(other, **family | change), covers_experts=True)


def test_the_id_follows_the_values_and_not_how_they_were_saved(tiny, saved, adapter):
    config = json.loads((adapter / ADAPTER).read_text()) | {"lora_dropout": 0.3}
    (adapter / ADAPTER).write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    shutil.copy(tiny / "tokenizer.json", adapter)
    ids = [id_of(saved, tiny), id_of(adapter, tiny)]
    (adapter / ADAPTER).write_text(json.dumps(config | {"lora_alpha": 7}))
    ids.append(id_of(adapter, tiny))
    edit_tensors(adapter, {f"{Q}.lora_B.weight": torch.ones(72, 4)})
    assert ids[0] == ids[1]
    assert len({*ids, id_of(adapter, tiny)}) == 3


def test_no_path_leads_out_of_the_root(saved, adapter):
    root = adapter.parent
    (root / "link").symlink_to(saved)
    (root / "files").mkdir()
    (root / "files" / WEIGHTS).symlink_to(saved / WEIGHTS)
    assert locate("adapter", str(root)) == locate(str(adapter), str(root)) == (str(adapter), "")
    for path in (str(saved), f"../{saved.name}", "link", "files", "/nowhere"):
        with pytest.raises(StartupError, match="outside --lora-root"):
            locate(path, str(root))
    with pytest.raises(StartupError, match="has no folder some/adapter"):
        locate("some/adapter", str(root))


def test_a_name_on_the_hub_is_pinned_to_its_commit(tiny, saved, adapter, monkeypatch):
    (adapter / "optimizer.pt").write_text("large")
    with mock_hub(adapter.parent) as hub:
        own = partial(snapshot_download, endpoint=hub.env["HF_ENDPOINT"], cache_dir=hub.env["HF_HOME"])
        monkeypatch.setattr("kvworker.lora.files.snapshot_download", own)
        assert (place := locate("some/adapter")) == ("some/adapter", "c" * 40)
        assert locate("hf://some/adapter", str(tiny)) == place
        assert id_of(folder_of(*place), tiny) == id_of(saved, tiny)
        assert hub.downloaded == {ADAPTER, WEIGHTS}
        with pytest.raises(StartupError, match="some/other is not a folder, and the hub did not give it"):
            locate("some/other")
