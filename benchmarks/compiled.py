"""Fixed shapes under real compilers: waste, compilations, and samples a second with compiling."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peers
from common import keep_freed_memory, parser_for, print_machine, print_table, sizes_named
from speed import in_new_process

from evenbatch import Plan
from evenbatch.padding import pad_arrays, pad_sequences

TOKENS, SHAPES, VOCABULARY, EPOCHS, GRAPHS = 8192, 4, 256, 1, 32
EXAMPLES = str(Path(__file__).parent.parent / "examples")


def lhotse_widths(lengths: np.ndarray, count: int) -> list[int]:
    """Its bucket edges, which give each bucket an equal total, and the longest length."""
    lhotse, sampling = map(peers.imported, ("lhotse", "lhotse.dataset.sampling.dynamic_bucketing"))
    cuts = [lhotse.MonoCut(str(i), 0, n, 0) for i, n in enumerate(lengths.tolist())]
    return [*map(int, sampling.estimate_duration_buckets(cuts, count)), int(lengths.max())]


def waste(plan: Plan, lengths: np.ndarray, ranks: int) -> float:
    padded = sum(np.prod(plan.shape_of(lengths[batch])) for batch in plan.batches())
    return float(1 - lengths.sum() / (padded * ranks))


def train_transformer(lengths: np.ndarray, options: dict[str, Any]) -> list[Any]:
    """In a process of its own, with an empty cache of compiled code."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    import torch

    keep_freed_memory()
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 64
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    embed, head = torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, 1)
    optimiser = torch.optim.SGD(torch.nn.ModuleList([layer, embed, head]).parameters(), 0.01)

    @torch.compile(dynamic=False)
    def mean_loss(tokens: Any, mask: Any) -> Any:
        ignored = ~mask & (torch.arange(mask.shape[1]) > 0)  # an empty row keeps its first position
        outputs = head(layer(embed(tokens), src_key_padding_mask=ignored)).squeeze(2)
        return (outputs.square() * mask).sum() / mask.sum()

    text = torch.randint(VOCABULARY, (int(lengths.max()),))
    start = time.perf_counter()
    plan = Plan(lengths, max_total=TOKENS, padded=True, **options)
    for epoch in range(EPOCHS):
        for batch in plan.batches(epoch):
            own = lengths[batch]
            mean_loss(*pad_sequences([text[:n] for n in own], plan.shape_of(own))).backward()
            optimiser.step()
            optimiser.zero_grad()
    rate = EPOCHS * len(lengths) / (time.perf_counter() - start)
    compilations = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return [compilations, f"{waste(plan, lengths, 1):.1%}", round(rate)]


def transformer(data: Path | None) -> None:
    if (frames := sizes_named("librispeech", data)) is None:
        return
    lengths = -(-frames // 4)  # as after a speech model's usual subsampling
    methods = {
        "the longest possible": {"shapes": [int(lengths.max())]},
        "multiples of 128": {"shapes": list(range(128, lengths.max() + 128, 128))},
        f"lhotse's edges, {SHAPES} buckets": {"shapes": lhotse_widths(lengths, SHAPES)},
        f"evenbatch, `shapes={SHAPES}`": {"shapes": SHAPES},
        "evenbatch, `shapes=7`": {"shapes": 7},
    }
    rows = [
        [name, *in_new_process(train_transformer, lengths, how)] for name, how in methods.items()
    ]
    title = f"A transformer under torch.compile, {EPOCHS} epoch(s) of librispeech"
    print_table(title, ["padded to", "compilations", "waste", "samples a second"], rows)


def train_graphs(sizes: dict[str, np.ndarray], method: str) -> list[Any]:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import sys

    sys.path.append(EXAMPLES)
    import with_jax

    keep_freed_memory()
    graphs, weights = with_jax.random_graphs(**sizes), with_jax.new_weights()
    batches = graph_batches(sizes, method)
    if not method.startswith("evenbatch"):  # only ours is charged for choosing its batches
        batches = list(batches)
    start, room = time.perf_counter(), np.zeros(2)
    for indices, shape in batches:
        arrays = with_jax.collate([graphs[i] for i in indices])
        batch, masks = pad_arrays(arrays, shape, points_to=with_jax.POINTS_TO)
        weights, _ = with_jax.step(weights, batch, masks["samples"], 1.0)
        room += shape["atoms"], shape["edges"]
    weights.block_until_ready()
    rate = len(graphs) / (time.perf_counter() - start)
    wastes = (f"{1 - own.sum() / n:.1%}" for own, n in zip(sizes.values(), room, strict=True))
    return [with_jax.step._cache_size(), *wastes, round(rate)]


def graph_batches(
    sizes: dict[str, np.ndarray], method: str
) -> Iterator[tuple[Any, dict[str, int]]]:
    plan = Plan(sizes, max_total={"atoms": int(GRAPHS * sizes["atoms"].mean())}, shapes=1)
    (shape,), order = plan.shapes, np.random.RandomState(0).permutation(len(sizes["atoms"]))
    if method == "evenbatch, `shapes=1`":
        yield from ((batch, shape) for batch in plan.batches())
    elif method.startswith("jraph"):
        yield from jraph_batches(sizes, order, {**shape, "samples": 2 * GRAPHS})
    else:
        batches = peers.cut(order, GRAPHS)
        heaviest = {name: max(own[b].sum() for b in batches) + 1 for name, own in sizes.items()}
        yield from ((batch, {**heaviest, "samples": GRAPHS + 1}) for batch in batches)


def jraph_batches(sizes: dict[str, np.ndarray], order: np.ndarray, shape: dict[str, int]) -> Any:
    """jraph chooses the graphs. They carry no data, so that all methods collate alike."""
    jraph, ends = peers.imported("jraph"), np.zeros(sizes["edges"].max(), np.int32)
    pairs = zip(order, sizes["atoms"][order], sizes["edges"][order], strict=True)
    graphs = (
        jraph.GraphsTuple(None, None, ends[:e], ends[:e], *np.array([[i], [n], [e]]))
        for i, n, e in pairs
    )
    for batch in jraph.dynamically_batch(graphs, shape["atoms"], shape["edges"], shape["samples"]):
        real = len(batch.n_node) - int(np.argmax(batch.n_node[::-1] > 0)) - 1
        yield batch.globals[:real], shape


def graph_network(data: Path | None, count: int = 16_000) -> None:
    methods = [
        "the heaviest batch",
        "jraph's `dynamically_batch`",
        "evenbatch, `shapes=1`",
    ]
    rows = []
    for name in ("qm9", "mad"):
        atoms, edges = (sizes_named(part, data) for part in (name, f"{name}.edges"))
        if atoms is not None and edges is not None:
            kept = np.random.RandomState(0).permutation(
                np.resize(np.arange(len(atoms)), max(count, len(atoms)))
            )[:count]
            sizes = {"atoms": atoms[kept], "edges": edges[kept]}
            runs = [[in_new_process(train_graphs, sizes, m) for m in methods] for _ in range(3)]
            for method, *results in zip(methods, *runs, strict=True):
                rows.append(
                    [name, method, *results[0][:-1], int(np.median([r[-1] for r in results]))]
                )
    header = ["data", "padded to", "compilations", "waste of atoms", "of edges", "samples a second"]
    print_table(f"A graph network under jax.jit, {count:,} graphs", header, rows)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--only", choices=["transformer", "graphs"])
    arguments = parser.parse_args()
    print_machine()
    if arguments.only in (None, "graphs"):
        graph_network(arguments.data)
    if arguments.only in (None, "transformer"):
        transformer(arguments.data)
