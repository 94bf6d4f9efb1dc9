"""More runs whose peak comes late. `python habits.py NAME --batch-size N` prints the whole run's peak.

The steps before the peak are light and those at it are few, so that a whole run on a GPU takes seconds.
"""

import argparse
import itertools
import json
import random
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

Run = Callable[[int], None]
RUNS: dict[str, Run] = {}


def run(function: Run) -> Run:
    RUNS[function.__name__] = function
    return function


def blanks(count: int, *shape: int) -> TensorDataset:
    return TensorDataset(torch.zeros(shape, dtype=torch.uint8).expand(count, *shape))


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@run
def lightning_finetuning(batch: int) -> None:
    """A callback thaws the backbone of a point cloud classifier after ten epochs. Another keeps the best checkpoint."""
    import lightning
    from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            blocks = (nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(16))
            self.backbone = nn.Sequential(nn.Linear(3, 256), *blocks)
            self.head = nn.Linear(256, 40)

        def forward(self, points: Tensor) -> Tensor:
            return self.head(self.backbone(points.float()).mean(1))

        def training_step(self, rows: list[Tensor]) -> Tensor:
            return self(rows[0]).square().mean()

        def validation_step(self, rows: list[Tensor]) -> None:
            self.log("validation_loss", self(rows[0]).square().mean())

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.head.parameters())

    callbacks = [BackboneFinetuning(unfreeze_backbone_at_epoch=10), ModelCheckpoint("out", monitor="validation_loss")]
    trainer = lightning.Trainer(accelerator="cuda", devices=1, max_epochs=11, logger=False, callbacks=callbacks)
    trainer.fit(Classifier(), DataLoader(blanks(2400, 4096, 3), batch), DataLoader(blanks(128, 4096, 3), batch))


@run
def accelerate_retrieval(batch: int) -> None:
    """After 250 accumulated fp16 updates, evaluation gathers every passage and scores queries against them all."""
    from accelerate import Accelerator

    def scores(queries: Tensor, passages: Tensor) -> Tensor:
        """Each token of a query counts its best match in a passage."""
        matches = queries.flatten(0, 1) @ passages.flatten(0, 1).T
        return matches.view(*queries.shape[:2], *passages.shape[:2]).amax(3).mean(1)

    def texts(count: int, length: int) -> DataLoader:
        return DataLoader(TensorDataset(torch.randint(8000, (1, length)).expand(count, -1)), batch)

    accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
    net = nn.Sequential(nn.Embedding(8000, 128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
    net, optimizer, pairs, passages, queries = accelerator.prepare(
        net, torch.optim.AdamW(net.parameters()), texts(500 * batch, 96), texts(16384, 64), texts(600, 32)
    )
    for (tokens,) in pairs:
        with accelerator.accumulate(net):
            logits = scores(*net(tokens).split([32, 64], 1))
            accelerator.backward(functional.cross_entropy(logits, torch.arange(len(logits), device=logits.device)))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    net.eval()
    with torch.no_grad():
        index = torch.cat([accelerator.gather_for_metrics(net(tokens)) for (tokens,) in passages])
        best = [accelerator.gather_for_metrics(scores(net(tokens), index).argmax(1)) for (tokens,) in queries]
    print("accuracy", (torch.cat(best).cpu() == torch.arange(600)).float().mean().item())


@run
def progressive_resizing(batch: int) -> None:
    """The data set's transform is replaced at epochs 20 and 23, by ones that give larger images."""
    import torchvision
    from torchvision.transforms import InterpolationMode, Resize

    class Images(Dataset):
        image = torch.zeros(3, 32, 32, dtype=torch.uint8)
        transform: nn.Module

        def __len__(self) -> int:
            return 1200

        def __getitem__(self, index: int) -> tuple[Tensor, int]:
            return self.transform(self.image), index % 10

    net = torchvision.models.resnet18(num_classes=10)
    net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    optimizer = torch.optim.SGD(net.cuda().parameters(), 1e-4, momentum=0.9)
    images = Images()
    loader = DataLoader(images, batch, shuffle=True, drop_last=True)
    sides = {0: 32, 20: 64, 23: 192}
    for epoch in range(24):
        if epoch in sides:
            images.transform = Resize(sides[epoch], InterpolationMode.NEAREST)
        for x, labels in loader:
            update(optimizer, functional.cross_entropy(net(x.cuda().float()), labels.cuda()))


@run
def late_discriminator(batch: int) -> None:
    """An autoencoder's adversarial loss starts at step 600. From then on, every 16th step adds a gradient penalty."""
    net = nn.Sequential(nn.Conv2d(3, 128, 8, 8), nn.SiLU(), nn.Conv2d(128, 192, 1), nn.PixelShuffle(8)).cuda()
    blocks = (nn.Sequential(nn.Conv2d(a, 64, 3, padding=1), nn.SiLU()) for a in (3, 64, 64, 64))
    critic = nn.Sequential(*blocks, nn.Conv2d(64, 1, 4, 4)).cuda()
    optimizer, critic_optimizer = torch.optim.Adam(net.parameters()), torch.optim.Adam(critic.parameters())
    for step in range(1, 611):
        real = torch.rand(batch, 3, 128, 128, device="cuda")
        fake = net(real)
        loss = functional.l1_loss(fake, real)
        if step < 600:
            update(optimizer, loss)
            continue
        update(optimizer, loss - 0.1 * critic(fake).mean())
        penalize = step % 16 == 0
        verdict = critic(real.requires_grad_(penalize))
        loss = functional.softplus(-verdict).mean() + functional.softplus(critic(fake.detach())).mean()
        if penalize:
            (slope,) = torch.autograd.grad(verdict.sum(), real, create_graph=True)
            loss = loss + slope.square().mean()
        update(critic_optimizer, loss)


@run
def joined_graphs(batch: int) -> None:
    """Shuffled graphs are joined into one for each batch, and a few have a hundred times the usual number of nodes."""
    sizes = [min(80000, int(random.lognormvariate(5.6, 1.6)) + 8) for _ in range(8000)]
    # A node hears itself and the seven before it, so every graph's edges are the first of the largest graph's.
    numbers = torch.arange(8 * max(sizes))
    chain = torch.stack([(numbers // 8 - numbers % 8).clamp(min=0), numbers // 8])
    graphs = [(torch.zeros(1, 4).expand(size, -1), chain[:, : 8 * size]) for size in sizes]

    def join(graphs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        starts = itertools.accumulate((len(nodes) for nodes, _ in graphs), initial=0)
        shifted = [edges + start for (_, edges), start in zip(graphs, starts, strict=False)]
        return torch.cat([nodes for nodes, _ in graphs]), torch.cat(shifted, 1)

    embed = nn.Linear(4, 256)
    layers = [nn.Sequential(nn.Linear(512, 256), nn.SiLU()) for _ in range(4)]
    optimizer = torch.optim.Adam(nn.ModuleList([embed, *layers]).cuda().parameters())
    for nodes, edges in DataLoader(graphs, batch, shuffle=True, collate_fn=join):
        state, (sources, targets) = embed(nodes.cuda()), edges.cuda()
        for layer in layers:
            messages = layer(torch.cat([state.index_select(0, sources), state.index_select(0, targets)], 1))
            state = state.index_add(0, targets, messages, alpha=1 / 8)
        update(optimizer, state.square().mean())


@run
def averaged_windows(batch: int) -> None:
    """An averaged copy is made at step 250. At step 300 it segments a whole scan, a batch of windows at a time."""
    blocks = (nn.Sequential(nn.Conv3d(a, 32, 3, padding=1), nn.ReLU()) for a in (1, 32))
    net = nn.Sequential(*blocks, nn.Conv3d(32, 14, 1)).cuda()
    optimizer = torch.optim.AdamW(net.parameters())
    averaged = None
    for step, (patches,) in enumerate(DataLoader(blanks(300 * batch, 1, 24, 24, 24), batch), 1):
        update(optimizer, net(patches.cuda().float()).square().mean())
        if step >= 250:
            averaged = averaged or torch.optim.swa_utils.AveragedModel(net).eval()
            averaged.update_parameters(net)
    with torch.inference_mode():
        for (scans,) in DataLoader(blanks(1, 1, 312, 384, 384)):
            scan = scans[0].cuda().float()
            votes = scan.new_zeros(14, *scan.shape[1:])
            spans = ([slice(start, start + 96) for start in range(0, side - 95, 72)] for side in scan.shape[1:])
            windows = list(itertools.product([slice(None)], *spans))
            for first in range(0, len(windows), batch):
                group = windows[first : first + batch]
                logits = averaged(torch.stack([scan[window] for window in group]))
                for window, part in zip(group, logits, strict=True):
                    votes[window] += part.softmax(0)
            print("foreground", votes.argmax(0).count_nonzero().item())
    torch.save(averaged.state_dict(), "averaged.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RUNS)
    parser.add_argument("--batch-size", type=int, required=True)
    flags = parser.parse_args()
    random.seed(1)
    torch.manual_seed(1)
    torch.set_num_threads(1)  # Several runs are measured side by side.
    torch.set_float32_matmul_precision("high")
    RUNS[flags.name](flags.batch_size)
    print(json.dumps({"allocated_bytes": torch.cuda.max_memory_allocated()}))


if __name__ == "__main__":
    main()
