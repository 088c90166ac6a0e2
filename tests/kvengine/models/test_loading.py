import shutil

import psutil
import pytest
from safetensors.torch import save

from kvengine.cache.sizing import GpuSpeed, step_limits
from kvengine.models.loader.weights import Checkpoint
from kvrelay.errors import StartupError
from kvrelay.settings import Settings
from tests.support.cluster import seeded, strict_cluster, undisturbed
from tests.support.kv import run_in_chunks
from tests.support.models import edit_json, engine_for, save_shards, take_tensors


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


async def test_dummy_weights_need_only_a_config_and_agree_between_workers(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    [expected] = await undisturbed(tmp_path, [([1, 2, 3], seeded(20))], load_format="dummy")
    async with strict_cluster(tmp_path, load_format="dummy") as cluster:
        reply = await cluster.client.generate([1, 2, 3], seeded(20))
        assert (reply.token_ids, reply.text) == (expected, "")
        assert cluster.decode.state.receiver.bytes_received > 0


def test_the_pool_is_sized_from_memory_and_touched_lazily(tiny):
    engine_for(tiny)
    before = psutil.Process().memory_info().rss
    small, large = (engine_for(tiny, num_kv_blocks=None, memory_bytes=size << 20) for size in (1696, 2696))
    assert large.limits.num_blocks == pytest.approx(2 * small.limits.num_blocks, rel=0.01)
    assert large.limits.num_blocks * 4096 > 900 << 20
    assert psutil.Process().memory_info().rss - before < 50 << 20


def test_a_copy_of_a_model_has_its_kv_id_and_kernels_change_only_numerics(tiny, copy):
    original, other = engine_for(tiny), engine_for(copy, kernels="torch", num_kv_blocks=9)
    assert original.kv_id == other.kv_id
    assert original.numerics_id != other.numerics_id


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory_bytes": 100 << 20}, "too little memory.* 100 MiB"),
        ({"num_kv_blocks": 10**9}, "too little memory.*1000000000 KV block"),
        ({"max_model_len": 513}, "513 is beyond the model's 512"),
        ({"max_model_len": 200, "num_kv_blocks": 8}, "200 is beyond the KV pool's 128"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        engine_for(tiny, **settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_key_value_heads": 0}, "must be a multiple of num_key_value_heads"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic' is not"),
        ({"intermediate_size": 64}, r"has shape \(100, 72\); the config says \(64, 72\)"),
        ({"num_hidden_layers": 3}, "has no model.layers.2"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(copy, changes, message):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        engine_for(copy)


def test_a_truncated_shard_is_named(copy):
    shard = sorted(copy.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(StartupError, match=shard.name):
        engine_for(copy)


@pytest.mark.parametrize("how", ["renamed over", "written into", "cut short", "another folder", "config"])
def test_files_that_change_in_mid_load_are_refused(copy, tmp_path, monkeypatch, how):
    tensors, file, read = take_tensors(copy), copy / "model.safetensors", Checkpoint.read
    save_shards(copy, {file.name: tensors}, index=None)
    other = shutil.copytree(copy, tmp_path / "other")
    save_shards(other, {file.name: {name: -one for name, one in tensors.items()}}, index=None)
    change = {
        "renamed over": lambda: (other / file.name).replace(file),
        "written into": lambda: shutil.copy2(other / file.name, file),
        "cut short": lambda: file.write_bytes(b""),
        "another folder": lambda: (copy.rename(tmp_path / "old"), other.rename(copy)),
        "config": lambda: edit_json(copy / "config.json", rms_norm_eps=0.1),
    }[how]

    def read_amid_a_change(self, name):
        if name == "model.layers.1.input_layernorm.weight":
            change()
        return read(self, name)

    monkeypatch.setattr(Checkpoint, "read", read_amid_a_change)
    with pytest.raises(StartupError, match="changed while the model was loading"):
        engine_for(copy)


@pytest.mark.parametrize("kernels", ["cpu", "torch"])
def test_a_file_that_is_written_into_after_the_load_changes_nothing(copy, kernels):
    tensors = {name: one.float() for name, one in take_tensors(copy).items()}
    (file := copy / "model.safetensors").write_bytes(save(tensors))
    engine = engine_for(copy, kernels=kernels)
    before = run_in_chunks(engine, [[1, 2, 3]], 3)[0]
    file.write_bytes(save({name: -one for name, one in tensors.items()}))
    assert (run_in_chunks(engine, [[1, 2, 3]], 3)[0] == before).all()


@pytest.mark.parametrize(
    ("settings", "expected"), [({"max_num_batched_tokens": 4}, (4, 4)), ({"max_num_seqs": 300}, (300, 300))]
)
def test_every_running_stream_fits_in_a_step(tiny, settings, expected):
    limits = engine_for(tiny, **settings).limits
    assert (limits.max_sequences, limits.max_step_tokens) == expected


@pytest.mark.parametrize(
    ("weight_bytes", "active", "bandwidth", "rate", "expected"),
    [
        pytest.param(16e9, 7.5e9, 3e12, 780e12, (512, 8192), id="8B on an H100"),
        pytest.param(16e9, 7.5e9, 0.26e12, 60e12, (512, 1024), id="8B on an L4"),
        pytest.param(35e9, 17e9, 3e12, 780e12, (512, 4096), id="a quarter of 70B on an H100"),
        pytest.param(61e9, 3e9, 3e12, 780e12, (1024, 8192), id="30B with experts on an H100"),
    ],
)
def test_a_gpus_step_budgets_follow_its_rates(weight_bytes, active, bandwidth, rate, expected):
    speed = GpuSpeed(weight_bytes / bandwidth, 2 * active / rate)
    assert step_limits(Settings(model="any"), speed) == expected
    assert step_limits(Settings(model="any", max_num_batched_tokens=300), speed) == (300, 300)
