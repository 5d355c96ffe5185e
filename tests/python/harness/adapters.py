"""The reference for LoRA: PEFT. Importing this imports torch."""

from pathlib import Path
from typing import Any

import peft
import torch

from harness import experts
from harness.models import config_in
from harness.runs import Tensors

RANK, ALPHA = 3, 5
_TARGETS = {
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "llama": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}


def write_adapter(folder: Path, base: Path, **options: Any) -> Path:
    """Has PEFT save an adapter in which neither factor is zero, so both have a gradient."""
    is_gpt2 = config_in(base)["model_type"] == "gpt2"
    defaults = {"target_modules": _TARGETS["gpt2" if is_gpt2 else "llama"]}
    config = peft.LoraConfig(
        r=RANK,
        lora_alpha=ALPHA,
        init_lora_weights=False,
        fan_in_fan_out=is_gpt2,
        **(defaults | options),
    )
    torch.manual_seed(1)
    model = peft.get_peft_model(experts.load(base), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter += 0.05 * torch.randn_like(parameter)
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def load(adapter: Path, base: Path) -> Any:
    return peft.PeftModel.from_pretrained(experts.load(base), adapter, is_trainable=True).eval()


def gradients(model: Any) -> Tensors:
    """Those of the tensors that train, under their names in a checkpoint."""
    result = {}
    for name, parameter in model.named_parameters():
        for wrapper in ("base_model.model.", ".modules_to_save", ".default"):
            name = name.replace(wrapper, "")
        if parameter.requires_grad:
            result[name] = parameter.grad.numpy()
    return result
