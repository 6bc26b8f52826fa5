"""A graph network in JAX, compiled once, with loss weights and a resume. It needs no torch.

python examples/with_jax.py [CHECKPOINT]
"""

import pickle
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from evenbatch import DistributedBatchSampler
from evenbatch.padding import pad_arrays

WIDTH, RATE, EPOCHS, SAVE_EVERY = 32, 0.02, 3, 10
POINTS_TO = {"senders": "atoms", "receivers": "atoms", "graph": "samples"}


def random_graphs(atoms: np.ndarray, edges: np.ndarray) -> list[dict[str, np.ndarray]]:
    """Graphs of these sizes. The target is the mean feature of a graph's nodes."""
    random, graphs = np.random.default_rng(0), []
    for nodes, pairs in zip(atoms, edges, strict=True):
        features = random.normal(random.normal(), 1, (nodes, WIDTH)).astype(np.float32)
        senders, receivers = random.integers(nodes, size=(2, pairs), dtype=np.int32)
        graphs.append({"features": features, "senders": senders, "receivers": receivers})
    return graphs


def collate(graphs: list[dict[str, np.ndarray]]) -> dict[str, dict[str, np.ndarray]]:
    """The batch's arrays, under the size that each has an entry for."""
    counts = np.array([len(graph["features"]) for graph in graphs])
    shifts = np.repeat(counts.cumsum() - counts, [len(graph["senders"]) for graph in graphs])
    joined = {name: np.concatenate([graph[name] for graph in graphs]) for name in graphs[0]}
    return {
        "atoms": {"features": joined["features"], "graph": np.repeat(range(len(graphs)), counts)},
        "edges": {name: joined[name] + shifts for name in ("senders", "receivers")},
        "samples": {"target": np.array([graph["features"].mean() for graph in graphs])},
    }


def new_weights() -> jax.Array:
    return jax.random.normal(jax.random.key(0), (3, WIDTH, WIDTH)) / WIDTH


def mean_loss(weights: jax.Array, batch: dict[str, Any], real: jax.Array) -> jax.Array:
    """Over the graphs that are `real`. Padding nodes and edges lie in the others."""
    features, graphs = batch["features"], len(real)
    for layer in weights:
        messages = jnp.tanh(features[batch["senders"]] @ layer)
        features += jax.ops.segment_sum(messages, batch["receivers"], len(features)) / WIDTH
    sums = jax.ops.segment_sum(jnp.tanh(features).mean(axis=1), batch["graph"], graphs)
    counts = jax.ops.segment_sum(jnp.ones(len(features)), batch["graph"], graphs)
    errors = (sums / jnp.maximum(counts, 1) - batch["target"]) ** 2
    return jnp.where(real, errors, 0).sum() / real.sum()


@jax.jit
def step(weights: jax.Array, batch: dict[str, Any], real: jax.Array, weight: float) -> Any:
    loss, gradient = jax.value_and_grad(mean_loss)(weights, batch, real)
    return weights - RATE * weight * gradient, loss


def main(checkpoint: Path | None = None) -> jax.Array:
    atoms = np.random.default_rng(0).integers(3, 60, 600)
    sizes = {"atoms": atoms, "edges": atoms * np.random.default_rng(1).integers(4, 20, 600)}
    graphs, weights = random_graphs(**sizes), new_weights()
    ranks = {"num_replicas": jax.process_count(), "rank": jax.process_index()}
    sampler = DistributedBatchSampler(sizes, max_total={"atoms": 512}, shapes=1, **ranks)
    (shape,) = sampler.plan.shapes
    if checkpoint and checkpoint.exists():
        saved, position = pickle.loads(checkpoint.read_bytes())
        weights = jnp.asarray(saved)
        sampler.load_state_dict(position)

    for epoch in range(sampler.epoch, EPOCHS):
        sampler.set_epoch(epoch)
        weighted = zip(sampler.loss_weights(), sampler, strict=True)
        for done, (weight, indices) in enumerate(weighted, sampler.start_step + 1):
            batch, masks = pad_arrays(
                collate([graphs[i] for i in indices]), shape, points_to=POINTS_TO
            )
            weights, loss = step(weights, batch, masks["samples"], weight)
            if checkpoint and done % SAVE_EVERY == 0:
                checkpoint.write_bytes(
                    pickle.dumps((np.asarray(weights), sampler.state_dict(done)))
                )
        print(f"epoch {epoch}: loss {loss:.4f}, shape {shape}")
    return weights


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
