"""Tiny LoRA adapters, made and run by PEFT."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.models import load_reference


def every_module(folder):
    """All that PEFT and kvrelay can both adapt."""
    kinds = torch.nn.Linear, torch.nn.Embedding
    return [name for name, one in load_reference(folder).named_modules() if isinstance(one, kinds)]


def every_parameter(folder):
    """Routed experts and their routers, which are no modules."""
    ends = ".experts.gate_up_proj", ".experts.down_proj", ".gate.weight", ".router.weight"
    return [name for name, _ in load_reference(folder).named_parameters() if name.endswith(ends)]


def save_adapter(base, folder, *, seed=0, **config):
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(load_reference(base), LoraConfig(**config))
        for name, parameter in model.named_parameters():
            if "lora_" in name:  # Large enough to sway every token.
                parameter.data.normal_(0, 0.2)
        model.save_pretrained(folder)
    return folder


def load_with_peft(base, folder):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(load_reference(base), folder).base_model.model.eval()
