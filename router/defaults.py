"""What a request gets for the parameters that it leaves out."""

from pathlib import Path
from typing import Any

from kvrelay.errors import explained
from kvrelay.requests import pack_params
from kvrelay.types import SamplingParams
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.vocabulary import read_model_json
from router.validation import check_ranges

_NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


def read_defaults(folder: Path) -> pb.SamplingParams:
    config = read_model_json(path := folder / "generation_config.json")
    values: dict[str, Any] = {
        name: neutral if config.get(name) is None else config[name] for name, neutral in _NEUTRAL.items()
    }
    with explained(f"cannot use {path}"):
        defaults = pack_params(SamplingParams(max_tokens=config.get("max_new_tokens"), **values))
        defaults.n = 1
        check_ranges(defaults)
    return defaults
