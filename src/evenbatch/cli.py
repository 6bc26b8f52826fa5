"""The `evenbatch` command."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from . import __version__, _stored
from ._errors import PlanError
from .planning._grouping import Chunks
from .planning._options import MODES, OVERSIZE, REMAINDER
from .planning._plan import Plan
from .report import _html, _text
from .report._survey import Survey
from .sizes._export import export_fairchem
from .sizes._read import joined, scanned

__all__ = ["main"]

_PASSED_ON = (
    "batch_size",
    "global_batch_size",
    "max_samples",
    "padded",
    "pad_to_multiple_of",
    "window",
    "accumulation_steps",
    "weights",
    "num_samples",
    "one_source_per_batch",
    "oversize",
    "remainder",
    "drop_last",
    "seed",
    "shuffle",
)
_READING = (
    "measure",
    "cutoff",
    "max_neighbors",
    "column",
    "table",
    "truth_table",
    "format",
    "workers",
    "ray",
)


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
    plan.set_defaults(run=_plan)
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
    index.set_defaults(run=_index)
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
    add("--column", metavar="NAME", help="of a table, where several fit")
    add("--table", action="append", metavar="NAME", help="GraphNeT's pulses; repeat to add up")
    add("--truth-table", metavar="NAME", help="GraphNeT's truth table, where several fit")
    add("--format", metavar="NAME", help="where the suffix does not tell")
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


def _plan(arguments: argparse.Namespace) -> None:
    mixes = bool(arguments.weights or arguments.one_source_per_batch)
    if arguments.sources:
        title = " ".join(arguments.sources)
        sizes, counts = _sizes(arguments.sources, _reading(arguments), apart=mixes)
    else:
        example = json.loads(
            resources.files(__package__).joinpath("mptrj_histogram.json").read_text()
        )
        title = f"Example: {example['title']} ({example['credit']})"
        sizes = np.repeat(np.array(example["size"], np.uint16), example["count"])
        counts = [len(sizes)]
        if all(getattr(arguments, mode) is None for mode in MODES):
            arguments.max_total = ["1024"]
            arguments.ranks = 8 if arguments.ranks is None else arguments.ranks
    plan = Plan(
        sizes,
        max_total=_bound("--max-total", arguments.max_total),
        min_total=_bound("--min-total", arguments.min_total),
        cost=_cost(arguments.cost, arguments.cost_power, sizes),
        chunks=None
        if arguments.samples_per_chunk is None
        else Chunks(arguments.samples_per_chunk, arguments.in_memory, arguments.loader_workers),
        sources=counts if mixes else None,
        num_replicas=1 if arguments.ranks is None else arguments.ranks,
        **{option: getattr(arguments, option) for option in _PASSED_ON},
    )
    survey = Survey(plan, arguments.epoch)
    if arguments.html:
        _write_page(Path(arguments.html), _html.as_page(survey, title))
    print(
        json.dumps(_text.as_data(survey), indent=2)
        if arguments.json
        else _text.as_text(survey, title)
    )


def _write_page(path: Path, page: str) -> None:
    if not path.parent.is_dir():
        raise PlanError(f"The folder {path.parent} does not exist. Make it first.")
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise PlanError(f"{path} exists and is no .html file, so it is kept. Choose another name.")
    with _stored.replacing(path) as file:
        file.write(page.encode())


def _index(arguments: argparse.Namespace) -> None:
    reading, export = _reading(arguments), arguments.fairchem and Path(arguments.fairchem)
    found = scanned(arguments.sources, **reading, index=arguments.output or True)
    sizes = joined(found.pieces)
    print(
        f"{len(sizes):,} sizes from {sizes.min():,} to {sizes.max():,}; {found.read:,} file(s) read"
    )
    print(_text.printable(f"Index: {found.stored}"))
    if export:
        columns = {"natoms": sizes}
        if arguments.measure == "edges":
            atoms = scanned(arguments.sources, **_without_edges(reading), index=True)
            columns = {"natoms": joined(atoms.pieces), "neighbors": sizes}
        export = export / "metadata.npz" if export.is_dir() else export
        export_fairchem(export, columns)
        print(_text.printable(f"fairchem metadata: {export}"))


def _reading(arguments: argparse.Namespace) -> dict[str, Any]:
    return {option: getattr(arguments, option) for option in _READING}


def _without_edges(reading: dict[str, Any]) -> dict[str, Any]:
    return reading | dict.fromkeys(("measure", "cutoff", "max_neighbors"))


def _sizes(sources: list[str], reading: dict[str, Any], apart: bool) -> tuple[Any, list[int]]:
    """One array, or a mapping from sources written NAME=FILE; and if `apart`, each one's count."""
    named: dict[str, list[str]] = {}
    for source in sources:
        name, equals, path = source.partition("=")
        if not equals or not name.isidentifier() or os.path.exists(source):
            name, path = "", source
        named.setdefault(name, []).append(path)
    if "" in named and len(named) > 1:
        raise PlanError(f"Name every source or none: {named[''][0]} needs a NAME= before it.")
    sizes = {}
    for name, paths in named.items():
        # Beside a size named "edges", the others are in their own units.
        own_unit = "edges" in named and name != "edges"
        options = _without_edges(reading) if own_unit else reading
        parts = [joined(scanned(part, **options).pieces) for part in (paths if apart else [paths])]
        sizes[name] = joined(parts)
    return sizes.get("", sizes), [len(part) for part in parts]


def _bound(flag: str, values: list[str] | None) -> Any:
    if values is None:
        return None
    bounds = {}
    for value in values:
        name, _, number = value.rpartition("=")
        try:
            bounds[name] = int(number)
        except ValueError:
            raise PlanError(f"{flag} takes a whole number or NAME=NUMBER, not {value!r}.") from None
    if len(bounds) < len(values) or ("" in bounds and len(bounds) > 1):
        raise PlanError(f"Give {flag} once, or once for each size as NAME=NUMBER.")
    return bounds.get("", bounds)


def _cost(cost: str | None, power: float | None, sizes: Any) -> Any:
    names = list(sizes) if isinstance(sizes, dict) else []
    if cost is not None and cost not in names and cost.lower().endswith(".npy"):
        try:
            stored = np.load(cost)
            return stored if power is None else stored.astype(np.float64) ** power
        except (ValueError, EOFError) as error:
            raise PlanError(f"{cost} is no whole array of numbers: {error}") from error
    if power is None:
        return cost
    if cost not in (names or [None, "size"]):
        raise PlanError(f"--cost-power needs --cost to name one of the sizes {names or ['size']}.")
    return lambda given: (given[cost] if names else given).astype(np.float64) ** power
