import re

import launch
import numpy as np


def test_the_graph_network_learns_on_two_ranks():
    out = launch.torchrun("examples/train.py", "--epochs", 3).stdout
    epochs = re.findall(r"(\d+) of (\d+) structures, mean error ([\d.]+)", out)
    assert len(epochs) == 3
    assert all(seen == total for seen, total, _ in epochs)
    assert float(epochs[-1][2]) < float(epochs[0][2])


def test_batches_that_are_packed_anew_relax_alike_in_fewer_calls_under_the_caps(monkeypatch):
    import relax

    def watched(batch, stock=relax.forces_of):
        assert all(sum(r.sizes[name] for r in batch) <= cap for name, cap in relax.CAPS.items())
        return stock(batch)

    monkeypatch.setattr(relax, "forces_of", watched)
    fixed, repacked = relax.rattled_crystals(40), relax.rattled_crystals(40)
    calls = relax.relax([*map(relax.Relaxation, repacked)])
    assert calls < 0.8 * relax.relax_in_fixed_batches([*map(relax.Relaxation, fixed)])
    for ours, theirs in zip(repacked, fixed, strict=True):
        np.testing.assert_allclose(ours.positions, theirs.positions, atol=1e-9)
        assert np.linalg.norm(ours.get_forces(), axis=1).max() < relax.CONVERGED
