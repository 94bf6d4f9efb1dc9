"""More public architectures for zoo.py's loop.

All but `speech` are held out: they were estimated before they were measured, and the emulator was not changed for them.
`speech` is not held out, because the rule for recurrent layers was fitted after its estimate had come out too low.
"""

import torch
import zoo
from torch import nn
from torch.nn import functional
from zoo import DEVICE, Loss


def segresnet() -> tuple[nn.Module, Loss]:
    """MONAI's net for brain tumours, with MONAI's loss."""
    import monai

    criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        volume = torch.randn(batch, 4, 96, 96, 96, device=DEVICE)
        return criterion(model(volume), torch.randint(3, (batch, 1, 96, 96, 96), device=DEVICE))

    return monai.networks.nets.SegResNet(init_filters=16, in_channels=4, out_channels=3, dropout_prob=0.2), loss


def lora() -> tuple[nn.Module, Loss]:
    """Adapters on a frozen Qwen2 in bf16, with checkpointing. Some samples of each batch are padded."""
    import peft
    import transformers

    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 6, "vocab_size": 32_000}
    config = transformers.Qwen2Config(num_attention_heads=14, num_key_value_heads=2, use_cache=False, **sizes)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        tokens = torch.randint(1000, (batch, 1024))
        mask = torch.ones_like(tokens)
        mask[::2, 900:] = 0
        labels = tokens.masked_fill(mask == 0, -100)
        return model(input_ids=tokens.to(DEVICE), attention_mask=mask.to(DEVICE), labels=labels.to(DEVICE)).loss

    return peft.get_peft_model(base, adapters), loss


def swin() -> tuple[nn.Module, Loss]:
    import timm

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        logits = model(torch.randn(batch, 3, 224, 224, device=DEVICE))
        return functional.cross_entropy(logits, torch.randint(1000, (batch,), device=DEVICE), label_smoothing=0.1)

    return timm.create_model("swin_tiny_patch4_window7_224", drop_path_rate=0.2), loss


def t5() -> tuple[nn.Module, Loss]:
    import transformers

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        source, target = torch.randint(1000, (batch, 512)), torch.randint(1000, (batch, 128))
        return model(input_ids=source.to(DEVICE), labels=target.to(DEVICE)).loss

    config = transformers.T5Config(decoder_start_token_id=0, use_cache=False)
    return transformers.T5ForConditionalGeneration(config), loss


def whisper() -> tuple[nn.Module, Loss]:
    import transformers

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        spectrogram, text = torch.randn(batch, 80, 3000), torch.randint(1000, (batch, 100))
        return model(input_features=spectrogram.to(DEVICE), labels=text.to(DEVICE)).loss

    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(use_cache=False)), loss


def video() -> tuple[nn.Module, Loss]:
    import torchvision

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        logits = model(torch.randn(batch, 3, 16, 112, 112, device=DEVICE))
        return functional.cross_entropy(logits, torch.randint(400, (batch,), device=DEVICE))

    return torchvision.models.get_model("r2plus1d_18"), loss


def speech() -> tuple[nn.Module, Loss]:
    """A spectrogram, bidirectional GRUs with dropout, and the CTC loss."""
    layers = {"gru": nn.GRU(201, 512, num_layers=3, dropout=0.1, bidirectional=True), "head": nn.Linear(1024, 29)}

    def loss(model: nn.Module, batch: int) -> torch.Tensor:
        sound, window = torch.randn(batch, 80_000, device=DEVICE), torch.hann_window(400, device=DEVICE)
        frames = torch.stft(sound, 400, 160, window=window, return_complex=True).abs().permute(2, 0, 1)
        scores = model.head(model.gru(frames)[0]).log_softmax(2)
        letters = torch.randint(1, 29, (batch, 60), device=DEVICE)
        return functional.ctc_loss(scores, letters, [len(frames)] * batch, [60] * batch)

    return nn.ModuleDict(layers), loss


zoo.MODELS |= {
    "segresnet": (segresnet, torch.float16),
    "lora": (lora, torch.bfloat16),
    "swin": (swin, torch.bfloat16),
    "t5": (t5, torch.bfloat16),
    "whisper": (whisper, torch.float16),
    "video": (video, torch.float16),
    "speech": (speech, torch.float16),
}

if __name__ == "__main__":
    zoo.main()
