"""Short runs on the libraries that people train with, each with random weights and drawn data.

`python on_libraries.py NAME --batch-size N` prints the run's peak. `bench/recipes_accuracy.py` compares the emulator
with what an H100 printed. The runs need trl, peft, bitsandbytes, diffusers, torch-geometric, scipy and ultralytics.
"""

from __future__ import annotations

import argparse
import json
import os
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

STEPS = 5
VOCABULARY = 32000
RECIPES: dict[str, Callable[[argparse.Namespace], None]] = {}


def recipe(train: Callable[[argparse.Namespace], None]) -> Callable[[argparse.Namespace], None]:
    RECIPES[train.__name__] = train
    return train


def fit(model: nn.Module, batches: Iterable[Any], loss_of: Callable[[Any], Tensor], in_bf16: bool = True) -> None:
    optimizer = torch.optim.AdamW([it for it in model.cuda().train().parameters() if it.requires_grad], 1e-5)
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=in_bf16):
            loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.3f}")


def text(least: int, most: int) -> str:
    return " ".join(f"w{random.randrange(3, VOCABULARY)}" for _ in range(random.randint(least, most)))


def saved_llama() -> tuple[str, Any]:
    """The folder of a Llama of 170 million parameters, and its tokenizer."""
    import tokenizers
    import transformers

    words = {
        word: index for index, word in enumerate(["<pad>", "<s>", "</s>", *map("w{}".format, range(3, VOCABULARY))])
    }
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="</s>")
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=8, pad_token_id=0, **sizes)
    if not os.path.exists("llama"):
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained("llama")
        tokenizer.save_pretrained("llama")
    return "llama", tokenizer


def trainer_settings(flags: argparse.Namespace) -> dict[str, Any]:
    settings = {"output_dir": "out", "report_to": "none", "save_strategy": "no", "bf16": True, "max_steps": STEPS}
    return {**settings, "per_device_train_batch_size": flags.batch_size}


def rows(flags: argparse.Namespace, row: Callable[[], dict[str, str]]) -> Any:
    import datasets

    return datasets.Dataset.from_list([row() for _ in range(STEPS * flags.batch_size)])


@recipe
def qlora(flags: argparse.Namespace) -> None:
    import peft
    import transformers
    import trl

    folder, tokenizer = saved_llama()
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits, device_map={"": 0})
    trl.SFTTrainer(
        model,
        trl.SFTConfig(optim="paged_adamw_8bit", **trainer_settings(flags)),
        train_dataset=rows(flags, lambda: {"text": text(300, 1000)}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM"),
    ).train()


@recipe
def dpo(flags: argparse.Namespace) -> None:
    import trl

    folder, tokenizer = saved_llama()
    pairs = rows(flags, lambda: {"prompt": text(50, 200) + " ", "chosen": text(100, 500), "rejected": text(100, 500)})
    settings = trl.DPOConfig(**trainer_settings(flags))
    trl.DPOTrainer(folder, args=settings, train_dataset=pairs, processing_class=tokenizer).train()


@recipe
def grpo(flags: argparse.Namespace) -> None:
    import trl

    def evenness(completions: list[str], **_: Any) -> list[float]:
        return [float(len(completion) % 2) for completion in completions]

    folder, tokenizer = saved_llama()
    settings = trl.GRPOConfig(max_completion_length=flags.new_tokens, num_generations=4, **trainer_settings(flags))
    prompts = rows(flags, lambda: {"prompt": text(100, 100)})
    trl.GRPOTrainer(folder, evenness, settings, prompts, processing_class=tokenizer).train()


@recipe
def diffusion_lora(flags: argparse.Namespace) -> None:
    import diffusers
    import peft

    with torch.device("cuda"):
        unet = diffusers.UNet2DConditionModel(cross_attention_dim=768)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        vae = diffusers.AutoencoderKL(block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks)
    for frozen in (unet, vae):
        frozen.requires_grad_(False).bfloat16()
    unet.add_adapter(peft.LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    diffusers.training_utils.cast_training_params(unet)
    scheduler = diffusers.DDPMScheduler()

    def loss_of(images: Tensor) -> Tensor:
        latents = vae.encode(images.cuda().bfloat16()).latent_dist.sample()
        noise, times = torch.randn_like(latents), torch.randint(1000, (len(images),), device="cuda")
        captions = torch.randn(len(images), 77, 768, device="cuda")
        return functional.mse_loss(unet(scheduler.add_noise(latents, noise, times), times, captions).sample, noise)

    fit(unet, (torch.rand(flags.batch_size, 3, 512, 512) for _ in range(STEPS)), loss_of)


@recipe
def pooled_graphs(flags: argparse.Namespace) -> None:
    """Graph attention, with half of each graph's nodes dropped by a learnt score after each layer."""
    import torch_geometric as pyg

    def graph(nodes: int) -> Any:
        return pyg.data.Data(torch.randn(nodes, 256), torch.randint(nodes, (2, 12 * nodes)), y=torch.randint(4, (1,)))

    layers = nn.ModuleList(pyg.nn.GATv2Conv(256, 64, heads=4) for _ in range(3))
    pools, head = nn.ModuleList(pyg.nn.TopKPooling(256, 0.5) for _ in layers), nn.Linear(256, 4)

    def loss_of(graphs: Any) -> Tensor:
        graphs = graphs.cuda()
        x, edges, owners = graphs.x, graphs.edge_index, graphs.batch
        for layer, pool in zip(layers, pools, strict=True):
            x, edges, _, owners, _, _ = pool(layer(x, edges).relu(), edges, batch=owners)
        return functional.cross_entropy(head(pyg.nn.global_mean_pool(x, owners)), graphs.y)

    graphs = [graph(random.randint(200, 600)) for _ in range(STEPS * flags.batch_size)]
    fit(nn.ModuleList([layers, pools, head]), pyg.loader.DataLoader(graphs, flags.batch_size), loss_of, in_bf16=False)


@recipe
def speech_pretraining(flags: argparse.Namespace) -> None:
    """wav2vec 2.0's contrastive loss, with its quantizer and its sampled negatives."""
    import transformers
    from transformers.models.wav2vec2 import modeling_wav2vec2 as wav2vec2

    model = transformers.Wav2Vec2ForPreTraining(transformers.Wav2Vec2Config(layerdrop=0.0))

    def loss_of(waves: Tensor) -> Any:
        shape = len(waves), int(model._get_feat_extract_output_lengths(waves.shape[1]))
        masked = wav2vec2._compute_mask_indices(shape, 0.65, 10)
        negatives = torch.tensor(wav2vec2._sample_negative_indices(shape, 100, masked)).long().cuda()
        return model(
            waves.cuda(), mask_time_indices=torch.tensor(masked).cuda(), sampled_negative_indices=negatives
        ).loss

    fit(model, (torch.randn(flags.batch_size, 160000) for _ in range(STEPS)), loss_of)


@recipe
def experts(flags: argparse.Namespace) -> None:
    """Qwen3's mixture of experts, with its loss for balance."""
    import transformers

    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_attention_heads": 16, "num_hidden_layers": 4}
    routing = {"num_experts": 32, "num_experts_per_tok": 4, "output_router_logits": True}
    with torch.device("cuda"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(vocab_size=8000, **sizes, **routing))
    tokens = (torch.randint(8000, (flags.batch_size, 1024)).cuda() for _ in range(STEPS))
    fit(model.bfloat16(), tokens, lambda it: model(it, labels=it).loss, in_bf16=False)


@recipe
def matched_boxes(flags: argparse.Namespace) -> None:
    """RT-DETR, which picks its queries by top-k and matches them to the boxes on the host."""
    import transformers

    def loss_of(images: Tensor) -> Any:
        boxes = [(0.2 + 0.3 * torch.rand(random.randint(1, 12), 4)).cuda() for _ in images]
        labels = [{"boxes": it, "class_labels": torch.randint(80, (len(it),)).cuda()} for it in boxes]
        return model(images.cuda(), labels=labels).loss

    model = transformers.RTDetrForObjectDetection(transformers.RTDetrConfig(num_labels=80))
    fit(model, (torch.rand(flags.batch_size, 3, 640, 640) for _ in range(STEPS)), loss_of, in_bf16=False)


@recipe
def sampled_masks(flags: argparse.Namespace) -> None:
    """Mask2Former, whose loss samples the points of which it is least sure."""
    import transformers

    def loss_of(images: Tensor) -> Any:
        masks = [torch.rand(random.randint(1, 8), 512, 512).round().cuda() for _ in images]
        classes = [torch.randint(80, (len(it),)).cuda() for it in masks]
        return model(images.cuda(), mask_labels=masks, class_labels=classes).loss

    model = transformers.Mask2FormerForUniversalSegmentation(transformers.Mask2FormerConfig(num_labels=80))
    fit(model, (torch.rand(flags.batch_size, 3, 512, 512) for _ in range(STEPS)), loss_of)


@recipe
def hard_negatives(flags: argparse.Namespace) -> None:
    """SSD, which sorts the losses of its background anchors."""
    import torchvision

    def loss_of(images: Tensor) -> Any:
        corners = [150 * torch.rand(random.randint(1, 12), 2) for _ in images]
        boxes = [torch.cat([it, it + 20 + 120 * torch.rand_like(it)], 1).cuda() for it in corners]
        targets = [{"boxes": it, "labels": torch.randint(1, 91, (len(it),)).cuda()} for it in boxes]
        return sum(model(list(images.cuda()), targets).values())

    model = torchvision.models.get_model("ssd300_vgg16", weights_backbone=None)
    fit(model, (torch.rand(flags.batch_size, 3, 300, 300) for _ in range(STEPS)), loss_of)


def draw_shapes(folder: Path, count: int) -> None:
    """Images of one to seven coloured diamonds, and their outlines as YOLO's labels."""
    from PIL import Image, ImageDraw

    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for index in range(count):
        image, labels = Image.new("RGB", (640, 640), "gray"), []
        for _ in range(random.randint(1, 7)):
            kind, radius = random.randrange(3), random.uniform(0.03, 0.2)
            x, y = (random.uniform(radius, 1 - radius) for _ in range(2))
            outline = [x - radius, y, x, y - radius, x + radius, y, x, y + radius]
            ImageDraw.Draw(image).polygon([640 * it for it in outline], fill=("red", "green", "blue")[kind])
            labels.append(" ".join(map(str, [kind, *outline])))
        image.save(folder / f"images/{index}.jpg")
        (folder / f"labels/{index}.txt").write_text("\n".join(labels))


def train_yolo(config: str, flags: argparse.Namespace) -> None:
    """Two epochs, each with its validation. Ultralytics is kept from the network, and given what it would download."""
    home = Path("yolo").resolve()
    (home / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (home / "Ultralytics/Arial.ttf").touch()
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(home))
    import ultralytics

    if not (home / "data.yaml").exists():
        draw_shapes(home / "train", 96)
        draw_shapes(home / "val", 32)
        for_amp_check = ultralytics.utils.WEIGHTS_DIR / "yolo26n.pt"
        for_amp_check.parent.mkdir(exist_ok=True)
        ultralytics.YOLO("yolo26n.yaml").save(for_amp_check)
        (home / "data.yaml").write_text(json.dumps({"path": str(home), "train": "train", "val": "val", "nc": 3}))
    settings = {"epochs": 2, "workers": 0, "plots": False, "amp": True, "project": home / "runs"}
    ultralytics.YOLO(config).train(data=home / "data.yaml", batch=flags.batch_size, **settings)


@recipe
def yolo_detection(flags: argparse.Namespace) -> None:
    train_yolo("yolo11s.yaml", flags)


@recipe
def yolo_segmentation(flags: argparse.Namespace) -> None:
    train_yolo("yolo11s-seg.yaml", flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--new-tokens", type=int, default=256, help="the length of GRPO's completions")
    flags = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    RECIPES[flags.name](flags)
    peaks = {"allocated_bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": torch.cuda.max_memory_reserved()}
    print(json.dumps(peaks))


if __name__ == "__main__":
    main()
