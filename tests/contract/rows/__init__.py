"""The table: one row for each setting that can bear on batches."""

import dataclasses
import os

from contract.rows import devices, loops, losses, potentials, streams, transformers, trl, watched
from contract.rows.faults import EVER_FAILED, FAULTS

__all__ = ["EVER_FAILED", "FAULTS", "HERE", "ROWS", "TRAINERS"]


def _with_limits_of_transformers(row):
    is_sharded_on_loading = row.split and "zero" not in row.split and "fsdp" not in row.settings
    if row.trainer in ("trainer", "sft") and is_sharded_on_loading:
        why = "transformers cannot resume a model that it has sharded while loading"
        return dataclasses.replace(row, no_restart=why)
    if row.on_second_device and row.trainer not in ("loop", "lightning"):
        why = "transformers and Accelerate cannot save a checkpoint from the simulated device"
        return dataclasses.replace(row, no_restart=why)
    if row.model.endswith("ctc lora"):
        return dataclasses.replace(row, no_restart="PEFT cannot save a model without embeddings")
    return row


ROWS = [*loops.ROWS, *transformers.ROWS, *trl.ROWS, *potentials.ROWS]
ROWS += [*losses.ROWS, *devices.ROWS, *streams.ROWS, *watched.ROWS]
ROWS = [*map(_with_limits_of_transformers, ROWS)]
# The trainers' requirements conflict, so `scripts/test-trainers` makes an environment for each.
ENVIRONMENTS = {
    "main": ("loop", "lightning", "accelerate", "trainer", "seq2seq"),
    "trl": ("sft", "dpo", "reward"),
    **{name: (name,) for name in ("mace", "nequip", "metatrain", "fairchem")},
}
ENVIRONMENT = os.environ.get("EVENBATCH_ENVIRONMENT", "main")
TRAINERS = ENVIRONMENTS.get(ENVIRONMENT, ())
HERE = [row for row in ROWS if row.trainer in TRAINERS and "zero" not in row.split]
if ENVIRONMENT == "deepspeed":  # the frameworks import it wherever it is installed
    HERE = [row for row in ROWS if "zero" in row.split]
assert len({row.id for row in ROWS}) == len(ROWS) and {row.id for row in ROWS} >= EVER_FAILED
