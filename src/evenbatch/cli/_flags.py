"""Parse the flags of the `evenbatch` command, and report its errors.

`main` is the entry point. It hands the parsed flags to a function of `_commands`.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..planning import MODES, Declared, Options, whole_in
from ..report import text as _text
from ..sizes import ORDERS
from ..support import VERSION, PlanError
from . import _commands

__all__ = ["main"]

_INTERRUPTED = 130  # the exit status that shells give after Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            arguments.run(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        # Python flushes stdout at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (PlanError, OSError) as error:
        _complain("error", error)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _complain(kind: str, message: object) -> None:
    """Print a warning or an error to stderr, without a traceback or control characters."""
    text = "\n".join(map(_text.printable, str(message).split("\n")))
    print(f"evenbatch: {kind}: {text}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    """Build the parser. It sets `run` to the function of the subcommand that was chosen."""
    parser = argparse.ArgumentParser(
        prog="evenbatch", description="Full, even, fresh batches for samples that differ in size."
    )
    parser.add_argument("--version", action="version", version=f"evenbatch {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_plan_command(commands)
    _add_index_command(commands)
    return parser


def _add_plan_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand `plan` and its flags."""
    plan = commands.add_parser(
        "plan",
        help="show what an epoch will look like",
        description="Plan an epoch, and compare it with random batches of the same mean size.",
        allow_abbrev=False,
    )
    plan.set_defaults(run=_commands.plan)
    plan.add_argument(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="files of samples or sizes; NAME=FILE for each of several sizes; "
        "none for a built-in example",
    )
    _add_plan_options(plan)
    _add_reading_options(plan)
    plan.add_argument("--epoch", type=_whole, default=0, metavar="N", help="the epoch to describe")
    plan.add_argument("--html", metavar="FILE", help="also write a report with charts")
    plan.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _add_index_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the subcommand `index` and its flags."""
    index = commands.add_parser(
        "index",
        help="read the sizes of a dataset once, and store them",
        description="Store sizes where `evenbatch plan` and read_sizes find them by themselves.",
        allow_abbrev=False,
    )
    index.set_defaults(run=_commands.index)
    index.add_argument("sources", nargs="+", metavar="SOURCE", help="files, folders or globs")
    index.add_argument("--output", metavar="FILE", help="store the index here instead")
    index.add_argument("--fairchem", metavar="FILE", help="also write fairchem's metadata.npz here")
    _add_reading_options(index)


def _add_reading_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that stand for the arguments of `read_sizes`."""
    add = parser.add_argument_group("reading sources").add_argument
    add(
        "--measure",
        metavar="UNIT",
        help="with --cutoff: 'edges', 'neighbors' (the most of an atom), or a list: 'atoms,edges'",
    )
    add("--cutoff", type=float, metavar="DISTANCE", help="below which atoms are neighbours")
    add("--max-neighbors", type=_whole, metavar="N", help="the most edges that count for one atom")
    add("--column", action="append", metavar="NAME", help="of a table; repeat for several sizes")
    add("--table", action="append", metavar="NAME", help="GraphNeT's pulses; repeat to add up")
    add("--truth-table", metavar="NAME", help="GraphNeT's truth table, where several fit")
    add("--format", metavar="NAME", help="where the suffix does not tell")
    add("--order", choices=ORDERS, help="of several files, where libraries differ")
    add("--workers", type=_whole, metavar="N", help="processes to scan with (default: one a core)")
    add("--ray", metavar="ADDRESS", help="scan on this Ray cluster")


def _add_plan_options(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each option that `Options` declares, and for `Plan`'s other arguments."""
    modes = parser.add_argument_group("mode (give one, or --global-batch-size and --max-total)")
    others = parser.add_argument_group("plan options")
    for name, option in Options.declared().items():
        flags = option.flags or ("--" + name.replace("_", "-"),)
        group = modes if name in MODES else others
        group.add_argument(*flags, dest=name, help=option.help, **_parsing(option))
    add = others.add_argument
    add("--drop-last", action="store_true", help="the same as --remainder drop")
    add("--cost", metavar="NAME|FILE", help="balance on this size, a .npy file or a saved cost")
    add("--cost-power", type=float, metavar="P", help="balance on the size to this power")
    add("--samples-per-chunk", type=_whole, metavar="N", help="samples lie in files of this many")
    add("--groups", metavar="FILE", help="a label for each sample: a .npy file, or one a line")
    add("--weights", type=float, nargs="+", metavar="W", help="mix the sources: a weight for each")


def _parsing(option: Declared) -> dict[str, Any]:
    """Return the arguments of `add_argument` that parse an option's type of value.

    None of them sets a default: a flag that is not given is None, which leaves that to `Plan`.
    """
    if option.takes is bool:
        switches_off = any(flag.startswith("--no-") for flag in option.flags)
        return {"action": "store_const", "const": not switches_off}
    if option.takes is dict:
        return {"action": "append", "metavar": "[NAME=]N"}
    if option.takes is list:
        return {"type": _count_or_list, "metavar": "N[,N...]"}
    if option.takes is float:
        return {"type": float, "metavar": "NUMBER"}
    if option.takes is str:
        return {"metavar": "NAME"}
    if option.takes is int:
        return {"type": _whole, "metavar": "N"}
    return {"choices": option.takes}


def _whole(text: str) -> int:
    """Parse a flag's value as a whole number, or raise the error that argparse reports."""
    try:
        return whole_in(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number") from None


def _count_or_list(text: str) -> int | list[int]:
    """Parse "8" as a number, and "8,16" as a list. A list of one entry is written "8,"."""
    if "," not in text:
        return _whole(text)
    return [_whole(part) for part in text.split(",") if part]
