"""Shows what some of MaxText's presets keep of a small Llama, whose code is not touched."""

import torch
import transformers

import lowtide.torch

config = transformers.LlamaConfig(
    vocab_size=100, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4, use_cache=False
)
model = transformers.LlamaForCausalLM(config)
tokens = torch.randint(100, (4, 128))

for preset in ["full", "save_qkv_proj", "save_dot_except_mlp", "minimal", "minimal_with_context", "none"]:
    budget = lowtide.torch.attach(model, policy=preset)
    model(input_ids=tokens, labels=tokens).loss.backward()
    report = budget.report()
    budget.remove()
    kept = sorted({tensor.name for tensor in report.tensors if tensor.name and tensor.placement == "device"})
    print(f"{preset:22} keeps {report.kept_bytes / 2**20:5.1f} MiB  {' '.join(kept)}")
