"""Plan quality and planning speed, beside the real fairchem and metatrain samplers."""

from pathlib import Path

import quality
import speed
from common import parser_for, print_machine
from first_use import first_use


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--multipack", type=Path, help="a checkout of imoneoi/multipack_sampler")
    parser.add_argument("--only", choices=["quality", "speed"])
    arguments = parser.parse_args()
    print_machine()
    if not arguments.multipack:
        print("multipack is absent: pass --multipack to include it")
    if arguments.only != "speed":
        quality.under_a_cap(arguments.data, arguments.multipack)
        quality.with_a_fixed_count(arguments.data)
    if arguments.only != "quality":
        speed.planning(1_580_312, arguments.multipack)  # all of MPtrj
        first_use()


if __name__ == "__main__":
    main()
