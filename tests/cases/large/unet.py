"""Trains a UNet of SDXL's size from random weights, with an average of them on the host. It needs diffusers."""

import argparse

import diffusers.training_utils
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=1)
batch = parser.parse_args().batch_size

unet = diffusers.UNet2DConditionModel(
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    block_out_channels=(320, 640, 1280),
    transformer_layers_per_block=(1, 2, 10),
    attention_head_dim=(5, 10, 20),
    cross_attention_dim=2048,
    use_linear_projection=True,
)
average = diffusers.training_utils.EMAModel(unet.parameters())
unet.enable_gradient_checkpointing()
unet.cuda()
optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-5)

for _ in range(20):
    latents, text = torch.randn(batch, 4, 128, 128).cuda(), torch.randn(batch, 77, 2048).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        prediction = unet(latents, torch.randint(1000, (batch,)).cuda(), text).sample
    torch.nn.functional.mse_loss(prediction.float(), latents).backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(average.state_dict(), "average.pt")
unet.to("cpu", torch.float16).save_pretrained("unet")
