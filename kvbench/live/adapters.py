"""`python -m kvbench.live.adapters FOLDER [FLAGS]`: what LoRA costs, in speed and in memory.

A cluster without LoRA and one with many adapters take turns. The adapters change every projection, and with
`--enable-moe-lora` those of routed experts too.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file

from kvbench.live.in_turn import measure
from kvbench.live.serving import Served, serving
from kvbench.load.plan import Options
from kvengine.models.config import read_config, shape_of
from kvengine.models.loader.adapters import WEIGHTS
from kvengine.models.loader.lora_targets import targets
from kvengine.models.loader.shards import ADAPTER
from kvrelay import Client, SamplingParams
from kvrelay.figures import print_table

_IN_A_BATCH = 8


def write_adapters(
    model: Path, root: Path, count: int, rank: int, *, with_experts: bool = False
) -> dict[str, Path]:
    """They share one file of tensors, and differ in their scales, so each has its own id."""
    tensors, folders = {}, {f"adapter-{index}": root / str(index) for index in range(count)}
    for name, layout in targets(shape_of(read_config(model)), with_experts=with_experts).items():
        if layout.is_projection:
            module, (outputs, inputs) = f"base_model.model.{name.removesuffix('.weight')}", layout.shape
            tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs) * inputs**-0.5
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank) * 0.01
    save_file(tensors, root / WEIGHTS)
    for index, folder in enumerate(folders.values()):
        folder.mkdir()
        (folder / WEIGHTS).hardlink_to(root / WEIGHTS)
        (folder / ADAPTER).write_text(json.dumps({"r": rank, "lora_alpha": rank * (1 + index / count)}))
    return folders


def _use_each(served: Served, names: list[str]) -> None:
    """A prompt shorter than a block leaves nothing in the KV cache."""
    with Client(served.address) as client:
        for count, name in enumerate(names, 1):
            client.generate([1000], SamplingParams(max_tokens=1), model=name)
            if count in (len(names) // 10, len(names) // 2, len(names)):
                print(f"after {count} adapters, the cluster has {served.mib} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder")
    parser.add_argument("--adapters", type=int, default=_IN_A_BATCH, help="to register, and use once each")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--enable-moe-lora", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workload", default="decode")
    asked, flags = parser.parse_known_args()
    model = asked.model
    with tempfile.TemporaryDirectory() as root:
        folders, config = (
            write_adapters(model, Path(root), asked.adapters, asked.rank, with_experts=asked.enable_moe_lora),
            Path(root) / "lora.yaml",
        )
        modules = {name: str(folder) for name, folder in folders.items()}
        limits = {"max-lora-rank": asked.rank, "enable-moe-lora": asked.enable_moe_lora}
        config.write_text(json.dumps({"enable-lora": True, "lora-modules": modules} | limits))
        rates = defaultdict[str, list[float]](list)
        with serving(model, *flags) as plain, serving(model, *flags, "--config", str(config)) as with_lora:
            print(f"without LoRA, the cluster has {plain.mib} MiB", flush=True)
            _use_each(with_lora, [*folders])
            turns = [
                ("without LoRA", plain, []),
                ("--enable-lora, the base model", with_lora, []),
                (f"{_IN_A_BATCH} adapters", with_lora, [*folders][:_IN_A_BATCH]),
            ]
            for turn in range(asked.rounds):
                for label, cluster, names in turns[:: -1 if turn % 2 else 1]:
                    rates[label].append(
                        asyncio.run(measure(cluster.address, Options(asked.workload), names))[0]
                    )
    rows = [
        [label, f"{statistics.median(own):.4g}", " ".join(f"{one:.4g}" for one in own)]
        for label, own in rates.items()
    ]
    print_table(["Requests", "Output tokens/s", "Each round"], rows)


if __name__ == "__main__":
    main()
