"""The manual's example of a trainer that has no integration. `scripts/test-trainers` runs these."""

import re
import runpy

import ase.io
import crystals
import launch
import pytest
import torch
from torch_geometric.data import Batch

EXAMPLE = "examples/sevennet.py"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = crystals.written(tmp_path_factory.mktemp("data"))
    return folder / "train.xyz", folder / "valid.xyz"


def losses(folder, *arguments, ranks=2):
    folder.mkdir(exist_ok=True)
    done = launch.torchrun(EXAMPLE, *arguments, cwd=folder, ranks=ranks)
    return [float(loss) for loss in re.findall(r"validation loss (\S+)", done.stdout)]


def test_a_stopped_run_goes_on_and_validation_is_that_of_the_whole_set(files, tmp_path):
    flags = [*files, "--max-atoms", 30]
    whole = losses(tmp_path / "whole", *flags)
    assert not losses(tmp_path / "stopped", *flags, "--stop-after", 2)
    assert losses(tmp_path / "stopped", *flags) == pytest.approx(whole, rel=1e-4)

    example = runpy.run_path(str(launch.ROOT / EXAMPLE))
    model = example["new_model"](valid := ase.io.read(files[1], ":"))
    model.load_state_dict(torch.load(tmp_path / "whole" / "checkpoint.pt")["model"])
    graphs = example["graph_build"](valid, example["CUTOFF"], transfer_info=False, y_from_calc=True)
    outputs = model(Batch.from_data_list(graphs))
    expected = sum(float(term.get_loss(outputs)) for term in example["TERMS"].values())
    assert whole[-1] == pytest.approx(expected, rel=1e-4)


def test_the_page_shows_the_example():
    page, example = ((launch.ROOT / name).read_text() for name in ("docs/potentials.md", EXAMPLE))
    lines = "".join(re.findall(r"```py\n(.*?)```", page, re.S)).splitlines()
    assert len(lines) > 20 and all(line.strip() in example for line in lines)
