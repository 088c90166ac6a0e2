"""Published models' shapes, so that a benchmark needs neither weights nor a network."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvrelay.errors import StartupError

_FIELDS = (
    "model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {
    "llama-3-8b": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False),
    "smollm2-135m": ("llama", 30, 576, 1536, 9, 3, 64, 49152, True),
    "tiny": ("llama", 2, 64, 128, 4, 2, 16, 512, True),
}


@contextmanager
def model_folder(shape: str) -> Iterator[Path]:
    """`shape` is one of `SHAPES`, or a folder that holds a config.json."""
    if shape not in SHAPES:
        if not (Path(shape) / "config.json").is_file():
            raise StartupError(
                f"{shape} is neither a folder with a config.json nor one of: {', '.join(SHAPES)}"
            )
        yield Path(shape)
        return
    config = dict(zip(_FIELDS, SHAPES[shape], strict=True)) | {
        "dtype": "bfloat16",
        "max_position_embeddings": 8192,
    }
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        yield Path(folder)
