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
    flags, sys.argv[1:] = parser.parse_known_args()
    limits = _limits.limits_from(parser, flags)
    install(
        edges=flags.edges,
        keep_batch_size=flags.keep_batch_size,
        watch=flags.watch,
        new_plan=flags.new_plan,
        **vars(limits),
    )
    need("metatrain.__main__", "This drop-in", extra="").main()


if __name__ == "__main__":
    main()
