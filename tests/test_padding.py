"""Padding to a shape changes neither the loss nor its gradient."""

import launch
import numpy as np
import pytest
import torch
from oracle import heavy_tailed
from torch import nn

from evenbatch import Plan, PlanError
from evenbatch.padding import pad_arrays, pad_graphs, pad_sequences


def assert_same_training(model, plain, padded):
    results = [
        (loss, *torch.autograd.grad(loss, [*model.parameters()])) for loss in (plain, padded)
    ]
    torch.testing.assert_close(*results)


def test_sequences_in_a_transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).double()
    samples = [torch.randn(n, 8).double() for n in (3, 7, 1)]
    padded, mask = pad_sequences(samples, (5, 9))
    outputs = layer(padded, src_key_padding_mask=~mask & (torch.arange(9) > 0))
    alone = torch.cat([layer(sample[None])[0] for sample in samples])
    assert_same_training(layer, alone.pow(3).mean(), outputs[mask].pow(3).mean())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_collated_batch_in_a_language_model(attention):
    import transformers

    config = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()
    ids = torch.tensor([[4, 5, 6, 7], [8, 9, 0, 0]])
    batch = {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }
    padded, mask = pad_sequences(batch, (4, 6))
    assert mask.sum() == 6 and {part.shape for part in padded.values()} == {(4, 6)}
    assert_same_training(model, model(**batch).loss, model(**padded).loss)


def test_pyg_batches():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GINEConv, global_mean_pool

    torch.manual_seed(0)
    sizes = {"nodes": heavy_tailed(60, top=30), "edges": heavy_tailed(60, 1, 90)}
    graphs = [
        Data(
            torch.randn(n, 4), torch.randint(n, (2, e)), torch.randn(e, 4), torch.randn(1), name="a"
        )
        for n, e in zip(*sizes.values(), strict=True)
    ]
    plan, model = Plan(sizes, max_total={"nodes": 120}, shapes=1), GINEConv(nn.Linear(4, 1))
    (shape,) = plan.shapes

    def errors(batch):
        nodes = model(batch.x, batch.edge_index, batch.edge_attr)
        return (global_mean_pool(nodes, batch.batch).squeeze(1) - batch.y).square()

    for indices in plan.batches():
        batch = Batch.from_data_list([graphs[i] for i in indices])
        padded, masks = pad_graphs(batch, shape)
        held = {"nodes": len(padded.x), "edges": len(padded.edge_attr), "samples": len(padded.y)}
        assert held == shape and padded.ptr.diff().min() == 1
        assert padded.x[masks["nodes"]].equal(batch.x) and masks["edges"].sum() == batch.num_edges
        assert_same_training(model, errors(batch).mean(), errors(padded)[masks["samples"]].mean())


def graph_of(nodes, **attributes):
    from torch_geometric.data import Data

    ring = torch.arange(nodes)
    return Data(
        pos=torch.ones(nodes, 3), edge_index=torch.stack([ring, ring.roll(1)]), **attributes
    )


SHAPE = {"nodes": 32, "edges": 40, "samples": 6}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("sizes", [[3], [3, 3, 3], [1, 1], [20], [3, 5]])
def test_an_attribute_has_one_shape_whatever_the_batch(sizes):
    def attributes(n):
        by_graph = {"stress": torch.ones(3, 3), "cell": torch.eye(3), "energy": torch.ones(1)}
        return by_graph | {"y": torch.ones(n), "gap": torch.ones(3), "length": torch.ones(n)}

    by = {"y": "nodes", "gap": "samples", "length": "edges"}
    padded, _ = pad_graphs([graph_of(n, **attributes(n)) for n in sizes], SHAPE, by=by)
    lengths = {name: len(padded[name]) for name in ("pos", *attributes(1))}
    of_graphs = {"energy": 6, "stress": 18, "cell": 18, "gap": 18}
    assert lengths == {"pos": 32, "y": 32, "length": 40} | of_graphs


def test_an_owner_that_one_batch_cannot_tell_is_pointed_out():
    with pytest.warns(UserWarning, match=r"by=\{'y': 'nodes'\}"):
        padded, _ = pad_graphs([graph_of(20, y=torch.ones(20))], SHAPE)
    assert len(padded.y) == 32
    with pytest.raises(PlanError, match="'y' has 1 entries, but there are 20 nodes"):
        pad_graphs([graph_of(20, y=torch.ones(1))], SHAPE, by={"y": "nodes"})


def test_faces_are_padded_to_a_size_of_their_own():
    sizes = {"nodes": [4, 6, 9, 5], "edges": [4, 6, 9, 5], "faces": [2, 7, 3, 5]}
    pairs = zip(sizes["nodes"], sizes["faces"], strict=True)
    meshes = [graph_of(nodes, face=torch.randint(nodes, (3, faces))) for nodes, faces in pairs]
    plan = Plan(sizes, max_total={"nodes": 16}, shapes=1)
    for indices in plan.batches():
        batch, (shape,) = [meshes[i] for i in indices], plan.shapes
        padded, masks = pad_graphs(batch, shape, by={"face": "faces"})
        assert padded.face.shape == (3, shape["faces"])
        assert masks["nodes"][padded.face].equal(masks["faces"].expand(3, -1))
        with pytest.raises(PlanError, match="'face' has no entry for each node"):
            pad_graphs(batch, shape)


def test_graphs_that_cannot_be_padded_are_refused_by_name():
    from torch_geometric.data import Batch, HeteroData

    typed = HeteroData(atom={"x": torch.ones(2, 1)})
    for graphs, words in (
        ([typed], "HeteroData"),
        (Batch.from_data_list([typed]), "HeteroData"),
        ([graph_of(3, adj=torch.eye(3).to_sparse())], "sparse 'adj'"),
        ([graph_of(3, angles=torch.ones(n)) for n in (7, 8)], "'angles' has no entry"),
    ):
        with pytest.raises(PlanError, match=words):
            pad_graphs(graphs, SHAPE)


def test_what_does_not_fit_is_refused():
    with pytest.raises(PlanError, match="true sizes"):
        pad_sequences([[1, 2, 3]], (1, 2))
    arrays = {"size": {"x": np.ones(3)}, "edges": {"to": np.array([2])}}
    with pytest.raises(PlanError, match="no padding entry"):
        pad_arrays(arrays, {"size": 3, "edges": 2}, points_to={"to": "size"})
    with pytest.raises(PlanError, match="no array 'too'"):
        pad_arrays(arrays, {"size": 4, "edges": 2}, points_to={"too": "size"})


WITHOUT_TORCH = """
import sys
from pathlib import Path

sys.modules["torch"] = None
sys.path.append("examples")
import jax, numpy as np, with_jax
from evenbatch.padding import pad_arrays

arrays = with_jax.collate(with_jax.random_graphs([3, 5], [4, 9]))
plain = {name: array for own in arrays.values() for name, array in own.items()}
shape = {"atoms": 12, "edges": 20, "samples": 4}
padded, masks = pad_arrays(arrays, shape, points_to=with_jax.POINTS_TO)
both = jax.jit(jax.value_and_grad(with_jax.mean_loss))
weights = with_jax.new_weights()
expected = both(weights, plain, np.ones(2, bool))
for ours, theirs in zip(both(weights, padded, masks["samples"]), expected):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-7)

whole = with_jax.main(checkpoint := Path(sys.argv[1]))
resumed = with_jax.main(checkpoint)  # from the middle of the last epoch
assert np.array_equal(whole, resumed) and with_jax.step._cache_size() == 1
"""


def test_jax_without_torch(tmp_path):
    done = launch.python(
        "-c", WITHOUT_TORCH, tmp_path / "saved", env={"JAX_PLATFORMS": "cpu"}, cwd=launch.ROOT
    )
    assert done.stdout.count("epoch 2") == 2 and done.stdout.count("epoch 0") == 1
