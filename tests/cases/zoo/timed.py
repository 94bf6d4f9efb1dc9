"""Public architectures for zoo.py's loop, which were first estimated after the rules for a step's time were settled."""

import held_out
import torch
from torch import nn
from torch.nn import functional

zoo = held_out.zoo
DEVICE, Loss = zoo.DEVICE, zoo.Loss


def of_timm(name: str) -> tuple[nn.Module, Loss]:
    import timm

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        logits = model(torch.randn(batch, 3, 224, 224, device=DEVICE))
        return functional.cross_entropy(logits, torch.randint(1000, (batch,), device=DEVICE))

    return timm.create_model(name), loss


def segformer() -> tuple[nn.Module, Loss]:
    import transformers

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        image, labels = (
            torch.randn(batch, 3, 512, 512, device=DEVICE),
            torch.randint(19, (batch, 512, 512), device=DEVICE),
        )
        return model(pixel_values=image, labels=labels).loss

    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=19)), loss


def bart() -> tuple[nn.Module, Loss]:
    import transformers

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        source, target = (torch.randint(1000, (batch, length), device=DEVICE) for length in (512, 256))
        return model(input_ids=source, labels=target).loss

    config = transformers.BartConfig(encoder_layers=4, decoder_layers=4, use_cache=False)
    return transformers.BartForConditionalGeneration(config), loss


def clip() -> tuple[nn.Module, Loss]:
    import transformers

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        image, text = torch.randn(batch, 3, 224, 224, device=DEVICE), torch.randint(1000, (batch, 77), device=DEVICE)
        return model(input_ids=text, pixel_values=image, return_loss=True).loss

    return transformers.CLIPModel(transformers.CLIPConfig()), loss


NEOX = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "num_attention_heads": 16}
zoo.MODELS |= {
    "densenet": (lambda: zoo.classifier("densenet121"), torch.float16),
    "mobilenet": (lambda: zoo.classifier("mobilenet_v2", channels_last=True), torch.bfloat16),
    "regnet": (lambda: zoo.classifier("regnet_y_3_2gf"), torch.bfloat16),
    "wide-resnet": (lambda: zoo.classifier("wide_resnet50_2", channels_last=True), torch.float16),
    "mixer": (lambda: of_timm("mixer_b16_224"), torch.bfloat16),
    "beit": (lambda: of_timm("beit_base_patch16_224"), torch.float16),
    "deit-f32": (lambda: of_timm("deit_small_patch16_224"), torch.float32),
    "segformer": (segformer, torch.bfloat16),
    "bart": (bart, torch.bfloat16),
    "clip": (clip, torch.bfloat16),
    "opt": (lambda: zoo.language("opt", 1024), torch.float16),
    "neox": (lambda: zoo.language("gpt_neox", 2048, **NEOX), torch.bfloat16),
}

if __name__ == "__main__":
    zoo.main()
