"""Long loops around a tiny network. Arguments: NAME BATCH.

`validate` allocates about 1070 MiB at batch 16, a training step about 100, and each output 1 MiB.
"""

import collections
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

name, batch = sys.argv[1], int(sys.argv[2])
net = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 1, 1)).cuda()
optimizer = torch.optim.Adam(net.parameters())


def batches(count: int) -> DataLoader:
    return DataLoader(TensorDataset(torch.zeros(1, 3, 128, 128).expand(count * batch, -1, -1, -1)), batch)


def step(images: Tensor) -> Tensor:
    output = net(images.cuda())
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()
    return output.detach()


def blank() -> Tensor:
    return torch.zeros(batch, 3, 128, 128, device="cuda")


def validate() -> None:
    with torch.no_grad():
        net(torch.zeros(batch, 3, 512, 512, device="cuda"))


def after_long_epoch() -> None:
    for (images,) in batches(1_000_000):
        step(images)
    validate()


def after_counted_epoch() -> None:
    def train_one_epoch() -> None:
        for _ in range(70_000):
            step(blank())

    for _ in range(2):
        train_one_epoch()
        validate()


def by_global_step() -> None:
    count = 0
    for _ in range(50):
        for (images,) in batches(3000):
            step(images)
            count += 1
            if count % 25_000 == 0:
                validate()


def in_a_helper() -> None:
    def maybe_validate(count: int) -> None:
        if count % 30_000 == 0:
            validate()

    for count, (images,) in enumerate(batches(100_000), 1):
        step(images)
        maybe_validate(count)


def in_while_loop() -> None:
    count = 0
    while count < 600_000:
        if count % 20_000 == 0 and count:
            validate()
        step(blank())
        count += 1


def in_late_epoch() -> None:
    for epoch in range(300):
        if epoch == 280:
            validate()
        for (images,) in batches(500):
            step(images)


def on_endless_stream() -> None:
    class Stream(IterableDataset):
        def __iter__(self) -> Iterator[Tensor]:
            while True:
                yield torch.zeros(3, 128, 128)

    stream = iter(DataLoader(Stream(), batch))
    for count in range(1, 100_001):
        step(next(stream))
        if count % 5000 == 0:
            validate()


def with_lasting_workers() -> None:
    class Repeated:
        def __init__(self, sampler: Iterable[list[int]]) -> None:
            self.sampler = sampler

        def __iter__(self) -> Iterator[list[int]]:
            while True:
                yield from self.sampler

    class Lasting(DataLoader):
        """One iterator serves all epochs."""

        def __init__(self, plain: DataLoader) -> None:
            super().__init__(plain.dataset, batch_sampler=Repeated(plain.batch_sampler))
            self.endless = super().__iter__()

        def __len__(self) -> int:
            return len(self.batch_sampler.sampler)

        def __iter__(self) -> Iterator[list[Tensor]]:
            return (next(self.endless) for _ in range(len(self)))

    for (images,) in Lasting(batches(40_000)):
        step(images)
    validate()


def beyond_the_end() -> None:
    for _ in range(4):
        for count in range(1, 50_001):
            step(blank())
            if count % 80_000 == 0:
                validate()


def beyond_a_prefetched_epoch() -> None:
    def prefetched(loader: DataLoader) -> Iterator[Tensor]:
        last = None
        for (images,) in loader:
            if last is not None:
                yield last
            last = images
        yield last

    for _ in range(3):
        for index, images in enumerate(prefetched(batches(5000))):
            if index >= 5000:
                validate()
            step(images)


def kept_for_an_epoch() -> None:
    for _ in range(3):
        kept = []
        for (images,) in batches(10_000):
            kept.append(step(images))


def kept_for_the_run() -> None:
    kept = []
    for _ in range(200):
        for (images,) in batches(100):
            kept.append(step(images))


def kept_by_the_model() -> None:
    kept = []
    net[2].register_forward_hook(lambda module, inputs, output: kept.append(output.detach()))
    for (images,) in batches(10_000):
        step(images)


def kept_in_a_queue() -> None:
    kept = collections.deque(maxlen=100)
    for (images,) in batches(10_000):
        kept.append(step(images))


def gathered_in_validation() -> None:
    for (images,) in batches(50):
        step(images)
    gathered = torch.zeros(0, 1, 128, 128, device="cuda")
    with torch.no_grad():
        for (images,) in batches(2000):
            gathered = torch.cat([gathered, net(images.cuda())])


def counting_its_predictions() -> None:
    for epoch in range(5):
        for (images,) in batches(5000):
            step(images)
        with torch.no_grad():
            assert sum(len(net(images.cuda())) for (images,) in batches(20)) == 20 * batch
        if epoch == 3:
            validate()


def using_a_hooks_features() -> None:
    features = []
    net[0].register_forward_hook(lambda module, inputs, output: features.append(output))
    for _ in range(50):
        (net(blank()).mean() + features.pop().mean()).backward()
        optimizer.step()
    validate()


def evaluating_first() -> None:
    """It counts how often the network really runs, without and with a hook."""
    runs, forward = [], net.forward
    net.forward = lambda images: runs.append(1) or forward(images)
    net.eval()
    for _ in range(2):
        for _ in range(100):
            validate()
        print("runs:", len(runs))
        net[0].register_forward_hook(lambda *_: None)
    net.train()
    for _ in range(50):
        step(blank())


def evaluating_on_its_training_data() -> None:
    loader = batches(5000)
    for _ in range(4):
        net.train()
        for (images,) in loader:
            step(images)
        net.eval()
        with torch.no_grad():
            for (images,) in loader:
                net(images.cuda())


def failing_later() -> None:
    for _ in range(50):
        step(blank())
    raise KeyError("no such metric")


def never_reading_a_loader() -> None:
    unread = batches(7)
    while unread is not None:
        step(blank())


globals()[name]()
