"""A hub model's download has the files that transformers would read, and none if it will be refused."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvrelay.settings import Settings
from kvrelay.v1 import inference_pb2 as pb
from router.text.model_text import ModelText
from tests.support.hub import mock_hub
from tests.support.models import edit_json, engine_for, save_shards, take_tensors

# In a process of its own, since the hub's library reads the environment on import.
LOCATE = """
import sys
from kvctl.processes.model_files import locate_model
from kvrelay.settings import Settings
print(locate_model(Settings(model="some/model")))
assert not {"torch", "transformers"} & sys.modules.keys()
"""


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        yield hub


@pytest.fixture
def published(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def locate(hub, **env):
    command = [sys.executable, "-c", LOCATE]
    result = subprocess.run(command, env=os.environ | hub.env | env, capture_output=True, text=True)
    return result.stderr if result.returncode else Path(result.stdout.strip())


def weights_sent(hub):
    return {name for name in hub.downloaded if name.endswith(".safetensors")}


def test_the_shards_that_the_index_names_and_every_template_arrive_and_serve_offline(hub, published, tiny):
    tensors = [*take_tensors(published).items()]
    shards = {"part[1].safetensors": dict(tensors[:5]), "rest.safetensors": dict(tensors[5:])}
    save_shards(published, shards)
    save_shards(published, {"model_fp16.safetensors": dict(tensors)}, index=None)
    (published / "additional_chat_templates").mkdir()
    (published / "additional_chat_templates/tool_use.jinja").write_text("use {{ tools[0].function.name }}")

    folder = locate(hub)
    assert weights_sent(hub) == shards.keys()
    assert engine_for(folder).weights_id == engine_for(tiny).weights_id
    chat = pb.Chat(messages=[{"role": "user"}], tools=[{"name": "time"}], tool_choice=pb.TOOL_CHOICE_REQUIRED)
    assert ModelText(folder, Settings(model="any")).chat.render(chat).text == "use time"
    assert locate(hub, HF_HUB_OFFLINE="1") == folder


@pytest.mark.long
def test_a_whole_file_is_taken_before_shards(hub, published):
    tensors = take_tensors(published)
    save_shards(published, {"model-1.safetensors": tensors})
    save_shards(published, {"model.safetensors": tensors}, index=None)
    assert isinstance(locate(hub), Path)
    assert weights_sent(hub) == {"model.safetensors"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE scaling 'dynamic' is not"),
        ({"vocab_size": 300}, "has shape (261, 72); the config says (300, 72)"),
        (None, "'modelopt' is not supported with quant_algo 'NVFP4_AWQ'"),
    ],
)
def test_a_refusal_comes_before_the_weights(hub, published, config, message):
    if config:
        edit_json(published / "config.json", **config)
    else:
        (published / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_AWQ"}}')
    assert message in str(locate(hub))
    assert not weights_sent(hub)
