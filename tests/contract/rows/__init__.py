"""The table: one row for each setting that can bear on batches."""

import os

from contract.rows import loops, potentials, transformers, trl
from contract.rows.faults import EVER_FAILED, FAULTS

__all__ = ["EVER_FAILED", "FAULTS", "HERE", "ROWS", "TRAINERS"]

ROWS = [*loops.ROWS, *transformers.ROWS, *trl.ROWS, *potentials.ROWS]
# The trainers' requirements conflict, so `scripts/test-trainers` makes an environment for each.
ENVIRONMENTS = {
    "main": ("loop", "lightning", "accelerate", "trainer", "seq2seq"),
    "trl": ("sft", "dpo", "reward"),
    **{name: (name,) for name in ("mace", "nequip", "metatrain", "fairchem")},
}
TRAINERS = ENVIRONMENTS.get(os.environ.get("EVENBATCH_ENVIRONMENT", "main"), ())
HERE = [row for row in ROWS if row.trainer in TRAINERS]
assert len({row.id for row in ROWS}) == len(ROWS) and {row.id for row in ROWS} >= EVER_FAILED
