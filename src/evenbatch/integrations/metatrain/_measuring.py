"""Measure the memory of one of metatrain's models, in training or as it was exported."""

import importlib
from collections.abc import Iterator
from typing import Any

import torch

from ...calibration import Calibration
from .. import _limits
from ._architectures import neighbour_lists_of


def calibrated(
    model: Any, targets: Any, dataset: Any, sizes: Any, memory_limit: int, trains: bool
) -> Calibration:
    """Measure the memory and time of `model` as it predicts `targets`, on batches from `dataset`.

    Args:
        sizes: of each structure. The result predicts a batch's memory from those.
        trains: measure the backward pass too.
    """
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):  # dpa3 has wrapped it by now
        model = model.module
    parameter = next(model.parameters())  # the inputs need its type and its device
    lists = neighbour_lists_of(model)
    neighbours = importlib.import_module("metatrain.utils.neighbor_lists")
    evaluate = importlib.import_module("metatrain.utils.evaluate_model").evaluate_model

    def collate(samples: list[Any]) -> list[Any]:
        add_lists = neighbours.get_system_with_neighbor_lists
        return [add_lists(sample.system, lists) for sample in samples]

    def forward(systems: list[Any]) -> Iterator[Any]:
        """Yield every tensor that the model predicts, gradients such as forces too."""
        systems = [system.to(dtype=parameter.dtype, device=parameter.device) for system in systems]
        for output in evaluate(model, systems, targets, trains).values():
            for block in output.blocks():
                yield block.values
                yield from (gradient.values for _, gradient in block.gradients())

    # Outside training the model is an exported script, of which we do not know whether it pads.
    return _limits.calibrated(
        model, forward, dataset, collate, sizes, memory_limit, trains, knows_form=trains
    )
