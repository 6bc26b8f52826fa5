import re

import launch


def test_the_graph_network_learns_on_two_ranks():
    out = launch.torchrun("examples/train.py", "--epochs", 3).stdout
    epochs = re.findall(r"(\d+) of (\d+) structures, mean error ([\d.]+)", out)
    assert len(epochs) == 3
    assert all(seen == total for seen, total, _ in epochs)
    assert float(epochs[-1][2]) < float(epochs[0][2])
