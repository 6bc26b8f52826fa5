"""MACE's own commands, with full batches.

python -m evenbatch.integrations.mace --max-atoms N <the arguments of mace_run_train>
python -m evenbatch.integrations.mace eval --max-atoms N <the arguments of mace_eval_configs>

`_training` runs the first, and `_labelling` the second.
"""

import sys
from collections.abc import Sequence

from ._labelling import label
from ._training import train

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> None:
    """Run `mace_run_train`, or `mace_eval_configs` after `eval`, with evenbatch's flags too."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["eval"]:
        label(arguments[1:])
    else:
        train(arguments)
