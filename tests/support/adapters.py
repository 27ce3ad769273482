"""LoRA adapters as PEFT saves them."""

import json

import torch
import transformers
from safetensors.torch import save_file


def add_adapter(folder, base, targets=("q_proj", "down_proj"), **settings):
    """Saves a random adapter for `base` in `folder`. Returns another folder, with the two merged."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in targets:
            matrix = module.weight.data if isinstance(module, torch.nn.Linear) else module.weight.data.T
            down = 0.2 * torch.randn(4, matrix.shape[1], generator=generator)
            up = 0.2 * torch.randn(matrix.shape[0], 4, generator=generator)
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
            matrix += (8 / 4**0.5 if settings.get("use_rslora") else 8 / 4) * up @ down
            if settings.get("use_dora"):
                tensors[f"{name}.lora_magnitude_vector"] = lengths = 1 + torch.rand(
                    len(up), generator=generator
                )
                matrix *= lengths[:, None] / matrix.norm(dim=1, keepdim=True)
        elif name in settings.get("modules_to_save", ()):
            tensors[f"{name}.weight"] = module.weight.data.neg_()
    folder.mkdir(exist_ok=True)
    save_file(
        {f"base_model.model.{key}": one for key, one in tensors.items()}, folder / "adapter_model.safetensors"
    )
    usual = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": 4,
        "lora_alpha": 8,
        "target_modules": targets,
    }
    (folder / "adapter_config.json").write_text(
        json.dumps(usual | {"base_model_name_or_path": str(base)} | settings)
    )
    model.save_pretrained(merged := folder.parent / "merged")
    return merged
