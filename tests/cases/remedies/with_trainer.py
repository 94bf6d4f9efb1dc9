"""A Llama with random weights under Hugging Face's Trainer, whole or as a LoRA."""

import argparse

import peft
import torch
import transformers

SIZES = {
    "small": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16, "vocab_size": 8000},
    "8b": {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("size", choices=SIZES)
parser.add_argument("--batch-size", type=int, required=True)
parser.add_argument("--tokens", type=int, default=2048)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--checkpoint", action="store_true")
flags = parser.parse_args()

with torch.device("cuda"):
    config = transformers.LlamaConfig(use_cache=False, **SIZES[flags.size])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16" if flags.lora else "float32")
if flags.lora:
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(8000, (512, flags.tokens))]
settings = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=flags.batch_size,
    gradient_accumulation_steps=flags.accumulate,
    gradient_checkpointing=flags.checkpoint,
    bf16=True,
    save_strategy="no",
    report_to=[],
)
transformers.Trainer(model, settings, train_dataset=samples).train()
