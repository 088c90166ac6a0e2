"""Compiles, with no GPU, whatever an engine would launch for one shape, and prints what came out.

It needs a process of its own, because the tests' Triton is in interpreter mode.
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvengine.backends.gpu.attention_trials import AttentionTrial
from kvengine.backends.gpu.backend import TritonBackend
from kvengine.backends.gpu.stack import Stack
from kvengine.cache.limits import Limits
from kvengine.distributed.group import Group
from kvengine.distributed.ranks import Rank
from kvengine.models.config import read_config
from kvengine.models.decoder import Decoder
from kvengine.models.layers.lora import Lora
from kvengine.models.loader.lora_targets import AdapterLimits
from kvengine.models.loader.tensors import layouts
from kvengine.models.spec import KV_DTYPES, spec_of
from kvengine.plan import Chunk, Draw, Processing
from kvengine.platform.device import Device
from kvengine.quantization.matrices import Quantised, scale_dtype
from kvengine.runners.device import DeviceRunner
from kvengine.sampling.logits_processor import LogitsProcessor
from kvengine.sampling.params import Sampling
from kvplan.costs.shapes import model_folder
from kvrelay.blocks import KvRegion


def main(shape, tp_size, capability, shared_kib, kind, kv, candidates, lora_rank=0):
    target, compiled, run = GPUTarget("cuda", int(capability), 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled.setdefault(kernel.hash, (kernel, serving))

    triton.JITFunction.run = compile_only
    torch.nn.functional.linear = lambda x, weight, bias: x.new_empty(len(x), len(weight))
    with model_folder(shape) as folder:
        spec = spec_of(read_config(folder))
    spec = replace(spec, mixers=spec.mixers[:2])
    device, tensors, group = Device("cpu"), layouts(spec), Group()
    group.rank = rank = Rank(0, int(tp_size))
    group.gather = lambda own: own.expand(rank.tp_size, *own.shape).clone()
    device.processors, device.capture = 132, lambda work: work() or work
    device.shared_bytes, device.capability = int(shared_kib) << 10, divmod(int(capability), 10)
    torch.mm = lambda *_, out: out
    kind, _, inputs_per_scale = kind.partition("/")

    def shaped(like, axis, length):
        # Nothing writes it, so it takes no memory.
        return torch.empty(*like[:axis], length, *like[axis + 1 :], dtype=torch.bfloat16)

    def read(name, as_saved=False):
        return shaped(tensors[name].shape, tensors[name].axis, len(tensors[name].span(rank)))

    cat = torch.cat

    def blank_cat(parts, axis=0):
        if parts[0].dtype != torch.bfloat16:
            return cat(parts, axis)
        return shaped(parts[0].shape, axis, sum(part.shape[axis] for part in parts))

    torch.cat = blank_cat

    def matrix(*names):
        outputs, inputs = (weight := torch.cat(list(map(read, names)))).shape
        if kind == "none" or not (tensors[names[0]].is_projection or "layers" not in names[0]):
            return weight
        own, group = ("int8", inputs) if "layers" not in names[0] else (kind, int(inputs_per_scale or inputs))
        scales = torch.empty(outputs, inputs // group, dtype=scale_dtype(own))
        return Quantised(own, group, torch.empty(outputs, inputs, dtype=torch.uint8), scales, scales)

    weights = SimpleNamespace(read=read, matrix=matrix, has=tensors.__contains__, dtype=torch.bfloat16)
    Stack.put, bounded = lambda *_: None, spec.cache_groups()[1:]
    limits = Limits(
        16, 64, 256, 2048, 0, 64 * len(bounded), sum(one.window for one in bounded), speculates=True
    )

    def run_all(operation, size):
        """As the autotuner does on a GPU. torch's own kernels need no compiling."""
        own = [one for one in operation.candidates(size) if one.name.startswith(("Triton", "widening"))]
        if isinstance(operation, AttentionTrial):
            for one in own:
                one.run(operation, *operation.random_inputs(size))
        return own[0]._replace(run=lambda *inputs: [one.run(*inputs) for one in own][-1])

    for deterministic in (False, True) if kind == "none" else (False,):
        fp8 = kind == "fp8" and device.capability >= (8, 9)
        serving, backend = (
            False,
            TritonBackend(device, torch.bfloat16, deterministic=deterministic, fp8_activations=fp8),
        )
        first = backend.tuner.best
        if candidates == "all":
            backend.tuner.best = run_all
        lora = (
            Lora(spec, backend, rank, device, 4, AdapterLimits(int(lora_rank), True)) if lora_rank else None
        )
        runner = DeviceRunner(backend, Decoder(spec, weights, backend, group, lora), KV_DTYPES[kv], limits)
        runner.warm_up()
        backend.tuner.best = first
        serving, draws = True, (Draw(1, 0, 1, 0, 0),)
        processing = Processing(
            LogitsProcessor(Sampling(max_tokens=9, min_tokens=2, seed=0), [], spec.vocab_size, None), []
        )
        for decodes, prompt in [(0, 16), (1, 333), (3, 2), (17, 64), (200, 1000)]:
            plan = [Chunk("", 5, [0], [0], draws, lora_slot=1)] * decodes + [
                Chunk("", 0, [0] * prompt, list(range(64)), draws, processing)
            ]
            runner.launch(plan)
            runner._sampled.zero_()
        runner.launch([Chunk("", 5, [0] * 3, [0], draws * 3, num_drafts=2)])
        for region in (
            runner.cache.geometry.whole(range(32)),
            KvRegion(range(1), range(1), range(3, 8)),
        ):
            data = torch.empty(runner.cache.geometry.wire_bytes(region), dtype=torch.uint8)
            runner.cache.gather([1, 2], region, data)
            runner.cache.scatter([1, 2], region, data)

    for kernel, while_serving in compiled.values():
        ptx = kernel.asm["ptx"]
        facts = {"name": kernel.name, "shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"])}
        products = re.findall(r"(?:wgmma.mma_async|mma).sync\S*", ptx)
        facts["products"] = sorted({"fp8" if ".e4m3.e4m3" in one else "16 bits" for one in products})
        takes_fp8 = kernel.name.startswith("multiply") and kernel.src.signature["x"] == "*fp8e4nv"
        print(json.dumps(facts | {"takes_fp8": takes_fp8, "while_serving": while_serving}))


if __name__ == "__main__":
    main(*sys.argv[1:])
