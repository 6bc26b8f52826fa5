"""`python -m evenbatch.integrations.metatrain`: `mtt`, with our flags before its own arguments."""

import argparse
import sys

from ...support import need
from .. import _limits
from . import install


def main() -> None:
    """Take our flags off the command line, and hand the rest to metatrain."""
    parser = argparse.ArgumentParser(
        "python -m evenbatch.integrations.metatrain", add_help=False, allow_abbrev=False
    )
    parser.add_argument("--edges", action="store_true")
    parser.add_argument("--new-plan", action="store_true")
    _limits.add_flags(parser)
    flags, metatrain_arguments = parser.parse_known_args()
    sys.argv[1:] = metatrain_arguments  # metatrain's parser reads them from there
    limits = _limits.limits_from(parser, flags)
    install(
        edges=flags.edges,
        max_atoms=limits.max_atoms,
        max_edges=limits.max_edges,
        memory_limit=limits.memory_limit,
        cost=limits.cost,
        keep_batch_size=flags.keep_batch_size,
        watch=flags.watch,
        new_plan=flags.new_plan,
    )
    need("metatrain.__main__", "This drop-in", extra="").main()


if __name__ == "__main__":
    main()
