import pytest
import torch
from safetensors.torch import save_file

from kvengine.models.loader.unwritten import check_written
from kvrelay.errors import StartupError

VOCABULARY = 1000
SHAPES = {"embedding": (VOCABULARY, 512), "experts": (5, 64, 96), "o.bias": (512,), "norm": (512,)}


@pytest.fixture
def save(tiny, tmp_path):
    def save(name, dtype=torch.bfloat16, **zeros):
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_bytes((tiny / "config.json").read_bytes())
        tensors = {name: torch.randn(shape).to(dtype) for name, shape in SHAPES.items()}
        for key, part in zeros.items():
            tensors[key].view(-1)[part] = 0
        save_file(tensors, folder / "model.safetensors")
        return folder

    return save


@pytest.mark.parametrize(
    ("name", "part"), [("experts", slice(7000, 7600)), ("norm", slice(256, None)), ("embedding", slice(9000))]
)
def test_a_hole_is_named(save, name, part):
    with pytest.raises(StartupError, match=f"half written: .* of {name} "):
        check_written(save("new", **{name: part}), save("first"), VOCABULARY)


def test_zeros_that_models_really_have_pass(save, tmp_path):
    pruned = {"experts": slice(100, 9000)}
    new = save("new", torch.float32, embedding=slice(-7 * 512, None), **pruned, **{"o.bias": slice(None)})
    check_written(new, save("first", **pruned), VOCABULARY)
    check_written(new, tmp_path / "gone", VOCABULARY)
    with pytest.raises(StartupError, match="experts"):
        check_written(new, save("dense"), VOCABULARY)
