"""A callback for fairchem's config that writes down what a run did."""

import json
import time
from pathlib import Path

import torch
from torchtnt.framework.callback import Callback


class Watch(Callback):
    def __init__(self, stall_at=None):
        self.stall_at = stall_at

    def note(self, **facts):
        with Path(f"{torch.distributed.get_rank()}.jsonl").open("a") as file:
            file.write(json.dumps(facts) + "\n")

    def on_train_start(self, state, unit):
        step = unit.train_step

        def noted(state, data):
            self.note(atoms=data.natoms.tolist())
            return step(state, data)

        unit.train_step = noted
        end = unit.eval_unit.on_eval_epoch_end

        def noted_end(state):
            figures = end(state)
            self.note(figures=[float(v) for k, v in sorted(figures.items()) if "second" not in k])
            return figures

        unit.eval_unit.on_eval_epoch_end = noted_end

    def on_train_step_start(self, state, unit):
        if unit.train_progress.num_steps_completed == self.stall_at:
            time.sleep(3)  # the checkpoint is written by another thread
            Path("stalled").touch()
            time.sleep(600)

    def on_train_end(self, state, unit):
        torch.save(list(unit.model.parameters()), f"{torch.distributed.get_rank()}.pt")
