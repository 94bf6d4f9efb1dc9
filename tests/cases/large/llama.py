"""A full fine-tune of a Llama with Accelerate, from sparse safetensors files that it first writes itself."""

import argparse
import json
import os
import struct

import accelerate
import torch
import transformers

SIZES = {
    "1b": {"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 1, "num_attention_heads": 32},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
SHARD_BYTES = 5 * 10**9


def write_checkpoint(config, folder):
    """Each file has a header, and a hole in the place of its weights."""
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    shards, end = [{}], 0
    for name, tensor in shapes.items():
        if end + 2 * tensor.numel() > SHARD_BYTES:
            shards, end = [*shards, {}], 0
        start, end = end, end + 2 * tensor.numel()
        shards[-1][name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    files = {}
    for number, shard in enumerate(shards):
        files.update(dict.fromkeys(shard, f"model-{number}.safetensors"))
        header = json.dumps({"__metadata__": {"format": "pt"}, **shard}).encode()
        header += b" " * (-len(header) % 8)
        with open(os.path.join(folder, f"model-{number}.safetensors"), "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            file.truncate(file.tell() + max(entry["data_offsets"][1] for entry in shard.values()))
    with open(os.path.join(folder, "model.safetensors.index.json"), "w") as index:
        json.dump({"metadata": {}, "weight_map": files}, index)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("size", choices=SIZES)
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--dtype", default="bfloat16")
options = parser.parse_args()

accelerator = accelerate.Accelerator()
config = transformers.LlamaConfig(vocab_size=128_256, num_key_value_heads=8, use_cache=False, **SIZES[options.size])
write_checkpoint(config, "pretrained")
model = transformers.AutoModelForCausalLM.from_pretrained("pretrained", dtype=getattr(torch, options.dtype))
model.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
loader = torch.utils.data.DataLoader(torch.randint(128_256, (2048, 512)), options.batch_size, num_workers=1)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

model.train()
for tokens in loader:
    accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
accelerator.save_state("state")
accelerator.unwrap_model(model).save_pretrained("tuned", state_dict=accelerator.get_state_dict(model))
print("saved")
