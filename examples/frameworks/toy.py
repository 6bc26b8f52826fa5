"""What the framework examples share: a tiny problem, a log of what was trained on, and a crash.

Each example trains three epochs, and resumes from the checkpoint in `--folder` if there is one:

    torchrun --standalone --nproc-per-node 2 with_ddp.py --folder run --die-at 8
    torchrun --standalone --nproc-per-node 2 with_ddp.py --folder run
"""

import argparse
import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

EPOCHS, SAVE_EVERY, CAP, RATE = 3, 3, 40, 0.05


class Sequences(torch.utils.data.Dataset):
    sizes = torch.tensor([1 + (7 * i) ** 2 % 37 for i in range(48)])

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        values = torch.arange(self.sizes[index], dtype=torch.float64).add(index).sin()
        return {"values": values, "index": torch.tensor(index)}

    def data_sizes(self, indices):
        return self.sizes[indices]


def collate(samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    features = [torch.stack([s["values"].mean(), s["values"].max()]) for s in samples]
    return {"features": torch.stack(features), "index": torch.stack([s["index"] for s in samples])}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(2, 2).double()

    def forward(self, features: torch.Tensor, index: torch.Tensor) -> dict[str, torch.Tensor]:
        """The mean loss over the batch's samples."""
        return {"loss": (self.layer(features) - index.double()[:, None] / 48).square().mean()}


class Run:
    def __init__(self, arguments: list[str] | None = None) -> None:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--folder", type=Path, default="run", help="for checkpoints and logs")
        parser.add_argument("--die-at", type=int, help="kill the last rank at this step")
        parser.add_argument("--fsdp", action="store_true", help="with_ddp.py: shard the model")
        self.arguments = parser.parse_args(arguments)
        self.folder = self.arguments.folder.absolute()
        self.folder.mkdir(exist_ok=True)
        self.checkpoint = self.folder / "checkpoint.pt"

    def note(self, step: int, epoch: int, index: torch.Tensor) -> None:
        """Log a batch of optimiser step `step`, counted from the start of training."""
        if step == self.arguments.die_at and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        entry = {"doomed": self.arguments.die_at is not None, "step": step, "epoch": epoch}
        with open(self.folder / "log.jsonl", "a") as log:
            log.write(json.dumps({**entry, "indices": index.tolist()}) + "\n")

    def save(self, state: dict) -> None:
        if dist.get_rank() == 0:
            torch.save(state, self.checkpoint.with_suffix(".tmp"))
            self.checkpoint.with_suffix(".tmp").replace(self.checkpoint)

    def finish(self, weights: dict[str, torch.Tensor]) -> None:
        if dist.get_rank() == 0:
            torch.save(list(weights.values()), self.folder / "final.pt")
            print("finished with", *(tensor.tolist() for tensor in weights.values()))
