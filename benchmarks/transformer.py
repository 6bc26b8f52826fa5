"""A transformer on padded batches of detector events."""

import itertools
import time

import numpy as np
import peers
import torch
from common import padding, print_table
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from evenbatch import Plan

FEATURES = 4


class Transformer(nn.Module):
    def __init__(self, width: int = 32, heads: int = 2, depth: int = 2) -> None:
        super().__init__()
        self.heads, self.embed, self.out = heads, nn.Linear(FEATURES, width), nn.Linear(width, 1)
        self.attend = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(depth))
        self.feed = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(depth)
        )

    def forward(self, events: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        x = self.embed(events)
        for attend, feed in zip(self.attend, self.feed, strict=True):
            q, k, v = attend(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            attended = scaled_dot_product_attention(q, k, v, attn_mask=real[:, None, None])
            x = x + attended.transpose(1, 2).flatten(2)
            x = x + feed(x)
        return (self.out(x).squeeze(2) * real).sum(1) / real.sum(1)


def pad(events: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    padded = nn.utils.rnn.pad_sequence(events, batch_first=True)
    return padded, torch.arange(padded.shape[1]) < torch.tensor([*map(len, events)])[:, None]


def compare(lengths: np.ndarray, device: torch.device, batch: int = 128) -> None:
    """One epoch each. A step is a list of sub-batches, whose gradients are added up."""
    random = peers.cut(np.random.RandomState(0).permutation(len(lengths)), batch)

    def split(shares: list[float]) -> list[list[np.ndarray]]:
        ordered = (b[np.argsort(lengths[b])] for b in random)
        return [
            [p for p in np.split(b, [int(s * len(b)) for s in shares]) if len(p)] for b in ordered
        ]

    start = time.perf_counter()
    ours = [[b] for b in Plan(lengths, batch_size=batch, padded=True).batches()]
    spent = {"evenbatch, `padded=True`": time.perf_counter() - start}
    epochs = {
        "random batches": split([]),
        "random, sorted and split in 8 in `collate_fn`": split([i / 8 for i in range(1, 8)]),
        "buckets 16 wide": [[b] for b in peers.buckets(lengths, batch)],
        "evenbatch, `padded=True`": ours,
    }
    torch.manual_seed(0)
    events = [torch.randn(length, FEATURES) for length in lengths]
    model = Transformer().to(device)
    optimiser = torch.optim.Adam(model.parameters())

    def train(parts: list[np.ndarray]) -> float:
        start = time.perf_counter()
        optimiser.zero_grad()
        for part in parts:
            padded, real = pad([events[i] for i in part])
            loss = model(padded.to(device), real.to(device)).square().sum() / batch
            loss.backward()
        optimiser.step()
        loss.item()  # waits for a GPU
        return time.perf_counter() - start

    train(ours[0])
    # The methods take turns step by step, so that a drift in the machine's speed hits all alike.
    for steps in zip(*epochs.values(), strict=True):
        for name, parts in zip(epochs, steps, strict=True):
            spent[name] = spent.get(name, 0) + train(parts)
    rows = [
        [
            name,
            padding(itertools.chain.from_iterable(steps), lengths),
            round(len(lengths) / spent[name]),
            f"{spent['random batches'] / spent[name]:.1f}",
        ]
        for name, steps in epochs.items()
    ]
    header = ["batches", "padding", "samples a second", "speed-up"]
    print_table(f"A transformer on km3net_orca lengths, batch {batch}, {device.type}", header, rows)
