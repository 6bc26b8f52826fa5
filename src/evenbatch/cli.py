"""The flags of the `evenbatch` command, and how it reports errors."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from . import __version__, _commands
from ._errors import PlanError
from .planning._options import OVERSIZE, REMAINDER
from .report import _text
from .sizes._sources import ORDERS

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            arguments.run(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (PlanError, OSError) as error:
        _complain("error", error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _complain(kind: str, message: object) -> None:
    text = "\n".join(map(_text.printable, str(message).split("\n")))
    print(f"evenbatch: {kind}: {text}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="evenbatch", description="Full, even, fresh batches for samples that differ in size."
    )
    parser.add_argument("--version", action="version", version=f"evenbatch {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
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
    plan.add_argument("--epoch", type=int, default=0, metavar="N", help="the epoch to describe")
    plan.add_argument("--html", metavar="FILE", help="also write a report with charts")
    plan.add_argument("--json", action="store_true", help="print JSON instead of a table")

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
    return parser


def _add_reading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading sources").add_argument
    add("--measure", metavar="UNIT", help="'edges' for neighbour pairs, with --cutoff")
    add("--cutoff", type=float, metavar="DISTANCE", help="below which atoms are neighbours")
    add("--max-neighbors", type=int, metavar="N", help="the most edges that count for one atom")
    add("--column", action="append", metavar="NAME", help="of a table; repeat for several sizes")
    add("--table", action="append", metavar="NAME", help="GraphNeT's pulses; repeat to add up")
    add("--truth-table", metavar="NAME", help="GraphNeT's truth table, where several fit")
    add("--format", metavar="NAME", help="where the suffix does not tell")
    add("--order", choices=ORDERS, help="of several files, where libraries differ")
    add("--workers", type=int, metavar="N", help="processes to scan with (default: all cores)")
    add("--ray", metavar="ADDRESS", help="scan on this Ray cluster")


def _add_plan_options(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_argument_group("mode (give one)").add_argument
    bound: dict[str, Any] = {"action": "append", "metavar": "[NAME=]N"}
    number: dict[str, Any] = {"type": int, "metavar": "N"}
    mode("--max-total", **bound, help="cap on a batch's total size; repeat for several sizes")
    mode("--batch-size", **number, help="samples in each batch")
    mode("--global-batch-size", **number, help="samples in each step, split by cost")
    add = parser.add_argument_group("plan options").add_argument
    add("--ranks", "--num-replicas", **number, help="data-parallel ranks (default 1)")
    add("--min-total", **bound, help="floor on a batch's total size")
    add("--max-samples", **number, help="cap on a batch's count, beside --max-total")
    add("--padded", action="store_true", help="a batch's total is count x longest")
    add("--pad-to-multiple-of", **number, help="round lengths up to this, with --padded")
    add("--cost", metavar="NAME|FILE", help="balance on this size, or on the costs in a .npy file")
    add("--cost-power", type=float, metavar="P", help="balance on the size to this power")
    add("--window", **number, help="steps whose samples may be regrouped, under a fixed count")
    add("--accumulation-steps", **number, default=1, help="batches for each rank in a step")
    add("--samples-per-chunk", **number, help="samples lie in files of this many")
    add("--in-memory", **number, default=1, help="chunks that a loader worker holds")
    add("--loader-workers", **number, default=0, help="the DataLoader's workers, with chunks")
    add("--weights", type=float, nargs="+", metavar="W", help="mix the sources: a weight for each")
    add("--num-samples", **number, help="draws in an epoch")
    add("--one-source-per-batch", action="store_true", help="never mix sources in a step")
    add("--oversize", choices=OVERSIZE, default="error", help="what to do above a cap")
    add("--remainder", choices=REMAINDER, help="what to do if ranks cannot get equal shares")
    add("--drop-last", action="store_true", help="the same as --remainder drop")
    add("--seed", **number, default=0)
    add("--no-shuffle", dest="shuffle", action="store_false", help="the same batches each epoch")
    add("--algorithm", **number, help="the version of the planner (default: the newest)")
