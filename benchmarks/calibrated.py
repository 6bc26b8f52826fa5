"""Calibrate, then measure every batch of an epoch against what was predicted."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformer
from common import keep_freed_memory, print_table
from graph_network import Graph, GraphNetwork, collate, errors

from evenbatch import Plan, calibrate
from evenbatch.calibration._meter import Meter

RANKS = 4


def row(
    model: torch.nn.Module,
    loss: Callable[[Any], torch.Tensor],
    dataset: list[Any],
    collate_fn: Callable[[list[Any]], Any],
    sizes: dict[str, np.ndarray],
    limit: int,
    padded: bool,
) -> list[object]:
    optimiser = torch.optim.Adam(model.parameters())
    device, state = next(model.parameters()).device, [model, optimiser]

    def step(batch: Any) -> None:
        optimiser.zero_grad()
        loss([part.to(device) for part in batch]).backward()
        optimiser.step()

    found = calibrate(step, dataset, collate_fn, limit, state=state, sizes=sizes, padded=padded)
    meter = Meter(step, lambda b: lambda: collate_fn([dataset[i] for i in b]), state, device, None)
    options = {"max_total": found.max_total, "padded": padded, "num_replicas": RANKS}
    balances, readings, predicted = [], [], []
    for cost in (next(iter(sizes)), found.cost):  # the first size alone, then the fitted cost
        plan = Plan(found.sizes(sizes), cost=cost, **options)
        batches = [batch for rank in range(RANKS) for batch in plan.batches(rank=rank)]
        readings = np.array([meter.read(batch) for batch in batches])
        predicted = [found.predict({n: s[batch] for n, s in sizes.items()})[1] for batch in batches]
        seconds = readings[:, 1].reshape(RANKS, -1)
        balances.append(seconds.mean(axis=0).sum() / seconds.max(axis=0).sum())
    error = np.median(abs(predicted / readings[:, 1] - 1))
    return [
        limit // 10**6,
        found.probes,
        f"{readings[:, 0].max() / limit:.1%}",
        f"{error:.1%}",
        *balances,
    ]


def compare(graphs: list[Graph], lengths: np.ndarray | None, device: str) -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    network = GraphNetwork().to(device)
    sizes = {
        "atoms": np.array([len(g.numbers) for g in graphs]),
        "edges": np.array([len(g.senders) for g in graphs]),
    }

    def graph_loss(parts: list[torch.Tensor]) -> torch.Tensor:
        return sum(error.mean() for error in errors(network, Graph(*parts)))

    rows = [["graph network", *row(network, graph_loss, graphs, collate, sizes, 40 * 10**6, False)]]
    if lengths is not None:
        model = transformer.Transformer().to(device)
        events = [torch.randn(length, transformer.FEATURES) for length in lengths]
        given = events, transformer.pad, {"size": lengths}, 40 * 10**6, True
        rows.append(
            ["transformer", *row(model, lambda parts: model(*parts).square().mean(), *given)]
        )
    header = ["model", "limit in MB", "probes", "heaviest batch ÷ limit", "median time error"]
    header += ["measured balance on size", "on the fitted cost"]
    print_table(f"Calibration, then one epoch on {RANKS} ranks' batches, {device}", header, rows)
