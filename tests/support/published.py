"""Tiny checkpoints in the published quantised formats, each with a twin of the same weights in float32."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

GROUP = 64
SHAPE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}


def words(codes, bits):
    """Along the last axis, lowest bits first."""
    fields = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 32 // bits)
    return torch.from_numpy(
        np.bitwise_or.reduce(fields << np.arange(0, 32, bits, np.uint32), 2).view(np.int32)
    )


def integers(shape, bits, groups, zero=None):
    codes, per_group = torch.randint(2**bits, shape), (shape[0], int(groups.max()) + 1)
    scales = ((0.5 + torch.rand(per_group)) / 2**bits / 2).half()
    zeros = (
        torch.full(per_group, zero)
        if zero
        else torch.randint(2 ** (bits - 1) - 3, 2 ** (bits - 1) + 3, per_group)
    )
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def awq(shape):
    codes, scales, zeros, weight = integers(shape, 4, torch.arange(shape[1]) // GROUP)
    order = (torch.arange(0, shape[0], 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    return {
        "qweight": words(codes[order].T, 4),
        "qzeros": words(zeros[order].T, 4),
        "scales": scales.T,
    }, weight


def gptq(bits, *, shuffled=False, less=1):
    def tensors(shape):
        order = torch.randperm(shape[1], generator=torch.Generator().manual_seed(0))
        groups = (order if shuffled else torch.arange(shape[1])) // GROUP
        codes, scales, zeros, weight = integers(shape, bits, groups)
        packed = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - less, bits)}
        return packed | {"scales": scales.T, "g_idx": groups.int()}, weight

    return tensors


def packed(shape):
    codes, scales, zeros, weight = integers(shape, 4, torch.arange(shape[1]) // GROUP)
    tensors = {"weight_packed": words(codes, 4), "weight_zero_point": words(zeros.T, 4).T}
    return tensors | {"weight_scale": scales, "weight_shape": torch.tensor(shape)}, weight


def int8(shape):
    codes, scales, _, weight = integers(shape, 8, torch.zeros(shape[1], dtype=torch.long), 128)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, weight


def fp8(name, rows, columns):
    """Blocks of that size share a scale."""

    def tensors(shape):
        codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = (0.5 + torch.rand(-(-shape[0] // rows), -(-shape[1] // columns))) / 800
        weight = codes.float() * scales[torch.arange(shape[0]) // rows][:, torch.arange(shape[1]) // columns]
        return {"weight": codes, name: scales.squeeze() if scales.numel() == 1 else scales}, weight

    return tensors


def compressed(layout, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": f"{layout}-quantized", "config_groups": groups}


_GPTQ = {"quant_method": "gptq", "group_size": GROUP, "bits": 4}
FORMATS = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}),
    "gptq": (gptq(4), _GPTQ),
    "gptq, activation order": (gptq(4, shuffled=True), _GPTQ | {"desc_act": True}),
    "gptq v2, 8 bits": (gptq(8, less=0), _GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}),
    "fp8 by tensor": (fp8("weight_scale", 999, 999), {"quant_method": "fp8"}),
    "fp8 by block": (
        fp8("weight_scale_inv", 128, 128),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "fp8 by row": (fp8("weight_scale", 1, 999), compressed("float", type="float", num_bits=8)),
    "w4a16": (packed, compressed("pack", type="int", num_bits=4, group_size=GROUP)),
    "w8a8": (int8, compressed("int", type="int", num_bits=8)),
}


def save_published(original, folder, name):
    """Returns the checkpoint and its twin. The last layer's attention output is left as it was."""
    (quantise, config), coded = FORMATS[name], {}
    plain = {key: value for path in original.glob("*.safetensors") for key, value in load_file(path).items()}
    torch.manual_seed(0)
    for key, value in sorted(plain.items()):
        if key.endswith("_proj.weight") and "1.self_attn.o_proj" not in key:
            parts, plain[key] = quantise(value.shape)
            coded |= {key.removesuffix("weight") + part: one.contiguous() for part, one in parts.items()}
        else:
            coded[key] = value
    for kind, tensors in (("published", coded), ("twin", plain)):
        shutil.copytree(original, folder / kind, ignore=shutil.ignore_patterns("model*"))
        save_file(tensors, folder / kind / "model.safetensors")
    path = folder / "published/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return folder / "published", folder / "twin"
