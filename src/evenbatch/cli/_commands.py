"""What the `evenbatch` command does, once its flags are parsed."""

import argparse
import json
import os
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from ..planning import MODES, Chunks, Options, Plan, view_of, whole_in
from ..report import Survey, html, text
from ..sizes import (
    by_name,
    columns_in,
    describe,
    described_sizes,
    export_fairchem,
    joined,
    measure_for_caps,
    scanned,
    shown,
    text_lines,
    usual_cost,
)
from ..support import PlanError

_USUAL_ENTRIES, _USUAL_RANKS = 512, 8
_OF_CHUNKS = ("in_memory", "loader_workers", "short_batches")
_READING = (
    "measure",
    "cutoff",
    "max_neighbors",
    "column",
    "table",
    "truth_table",
    "format",
    "order",
    "workers",
    "ray",
)


def plan(arguments: argparse.Namespace) -> None:
    _refuse_idle_flags(arguments)
    mixes = bool(arguments.weights or arguments.one_source_per_batch)
    if arguments.sources:
        title = " ".join(arguments.sources)
        reading = _reading(arguments)
        if arguments.padded_per and all(getattr(arguments, mode) is None for mode in MODES):
            title += _assume_a_job(arguments)
        if not any(map(_name_of, arguments.sources)):
            caps = arguments.max_total and _bound("--max-total", arguments.max_total)
            asked = reading["measure"], arguments.cutoff, caps, arguments.padded_per
            reading["measure"] = measure_for_caps(*asked)
        sizes, counts, source = _sizes(arguments.sources, reading, apart=mixes)
        if isinstance(reading["measure"], (list, tuple)):
            arguments.cost = arguments.cost or usual_cost(sizes, arguments.padded_per)
    else:
        example = json.loads(
            resources.files("evenbatch").joinpath("mptrj_histogram.json").read_text()
        )
        title = f"Example: {example['title']} ({example['credit']})"
        sizes = np.repeat(np.array(example["size"], np.uint16), example["count"])
        counts, source = [len(sizes)], "the built-in histogram (atoms)"
        if all(getattr(arguments, mode) is None for mode in MODES):
            arguments.max_total = ["1024"]
            arguments.num_replicas = (
                _USUAL_RANKS if arguments.num_replicas is None else arguments.num_replicas
            )
    options = {name: getattr(arguments, name) for name in Options.declared()}
    options = {name: value for name, value in options.items() if value is not None}
    for name in options.keys() & {"max_total", "min_total"}:
        options[name] = _bound("--" + name.replace("_", "-"), options[name])
        if arguments.padded_per and isinstance(
            options[name], int
        ):  # a plain bound is on the entries
            options[name] = {arguments.padded_per: options[name]}
    of_chunks = {name: options.pop(name) for name in _OF_CHUNKS if name in options}
    if arguments.samples_per_chunk is not None:
        options["chunks"] = Chunks(arguments.samples_per_chunk, **of_chunks)
    planned = Plan(
        sizes,
        cost=_cost(arguments.cost, arguments.cost_power, sizes),
        groups=arguments.groups and _labels(Path(arguments.groups)),
        weights=arguments.weights,
        sources=counts if mixes else None,
        drop_last=arguments.drop_last,
        **options,
    )
    survey = Survey(view_of(planned), arguments.epoch, source=source)
    if arguments.html:
        html.write_page(Path(arguments.html), html.as_page(survey, title))
    print(
        json.dumps(text.as_data(survey), indent=2)
        if arguments.json
        else text.as_text(survey, title)
    )


def _assume_a_job(arguments: argparse.Namespace) -> str:
    """Fill in a usual cap and number of ranks, and return words that name them."""
    arguments.max_total = [f"{arguments.padded_per}={_USUAL_ENTRIES}"]
    arguments.num_replicas = arguments.num_replicas or _USUAL_RANKS
    arguments.oversize = arguments.oversize or "alone"
    return f", taking --max-total {arguments.max_total[0]} --ranks {arguments.num_replicas}"


def _refuse_idle_flags(arguments: argparse.Namespace) -> None:
    """Raise `PlanError` for a flag that has no effect without another argument."""
    needs = {
        "--samples-per-chunk": (arguments.samples_per_chunk is not None, _OF_CHUNKS),
        "a SOURCE": (bool(arguments.sources), _READING),
    }
    for needed, (is_given, names) in needs.items():
        for name in names:
            if not is_given and getattr(arguments, name) is not None:
                flag = "--" + name.replace("_", "-")
                raise PlanError(f"{flag} has no effect without {needed}. Add that, or remove it.")


def index(arguments: argparse.Namespace) -> None:
    """Run `evenbatch index`: store the sizes of each column, and export them if that is asked."""
    reading = _reading(arguments)
    columns = columns_in(reading.pop("column"), arguments.output)
    if arguments.fairchem:
        if len(columns) > 1:
            raise PlanError("--fairchem stores one column, as natoms. Give --column once.")
        if "neighbors" in (arguments.measure or ""):
            raise PlanError("fairchem's metadata has atoms and edges. Give --measure atoms,edges.")
        reading["order"] = reading["order"] or "fairchem"
    for column in columns:
        reading["column"] = column
        found = scanned(arguments.sources, **reading, index=arguments.output or True, renew=True)
        sizes = joined(found.pieces)
        # Only a scan for several sizes names them.
        by_measure = by_name(sizes, found.names) if found.names else {arguments.measure: sizes}
        first = next(iter(by_measure.values()))
        print(
            f"{len(first):,} sizes from {first.min():,} to {first.max():,}; "
            f"{found.read:,} file(s) read"
        )
        print(text.printable(f"Sizes: {describe(shown(arguments.sources), found.notes.values())}"))
        print(text.printable(f"Index: {found.stored}"))
        if arguments.fairchem:
            _export_for_fairchem(arguments, reading, by_measure)


def _export_for_fairchem(
    arguments: argparse.Namespace, reading: dict[str, Any], by_measure: dict[str, Any]
) -> None:
    """Write fairchem's `metadata.npz`, which calls the atoms "natoms" and the edges "neighbors"."""
    if "edges" not in by_measure:
        fields = {"natoms": next(iter(by_measure.values()))}
    elif "atoms" in by_measure:
        fields = {"natoms": by_measure["atoms"], "neighbors": by_measure["edges"]}
    else:
        atoms = scanned(arguments.sources, **_without_edges(reading), index=True)
        fields = {"natoms": joined(atoms.pieces), "neighbors": by_measure["edges"]}
    path = Path(arguments.fairchem)
    if path.is_dir():
        path /= "metadata.npz"
    export_fairchem(path, fields)
    print(text.printable(f"fairchem metadata: {path}"))


def _reading(arguments: argparse.Namespace) -> dict[str, Any]:
    reading = {option: getattr(arguments, option) for option in _READING}
    if len(arguments.column or ()) == 1:
        reading["column"] = arguments.column[0]
    if "," in (arguments.measure or ""):
        reading["measure"] = arguments.measure.split(",")
    return reading


def _without_edges(reading: dict[str, Any]) -> dict[str, Any]:
    return reading | dict.fromkeys(("measure", "cutoff", "max_neighbors"))


def _sizes(sources: list[str], reading: dict[str, Any], apart: bool) -> tuple[Any, list[int], str]:
    """One array, or a mapping from sources written NAME=FILE or from several columns.

    Also each source's count if `apart`, and what was read.
    """
    named: dict[str, list[str]] = {}
    for source in sources:
        name = _name_of(source)
        named.setdefault(name, []).append(source.removeprefix(f"{name}=") if name else source)
    if "" in named and len(named) > 1:
        raise PlanError(f"Name every source or none: {named[''][0]} needs a NAME= before it.")
    several = any(isinstance(reading[option], (list, tuple)) for option in ("column", "measure"))
    if several and "" not in named:
        raise PlanError("Several columns name their sizes themselves. Remove each NAME=.")
    sizes: dict[str, Any] = {}
    words = []
    for name, paths in named.items():
        # Beside a size named "edges", the others are in their own units.
        searched = {"edges", "neighbors"} & set(named)
        own_unit = bool(searched) and name not in searched
        options = _without_edges(reading) if own_unit else reading
        found = [described_sizes(part, **options) for part in (paths if apart else [paths])]
        parts = [part if isinstance(part, dict) else {name: part} for part, _ in found]
        sizes |= {key: joined([part[key] for part in parts]) for key in parts[0]}
        words += [text for _, text in found]
    return (
        sizes.get("", sizes),
        [len(next(iter(part.values()))) for part in parts],
        "; ".join(words),
    )


def _name_of(source: str) -> str:
    """The NAME of a source that is written NAME=FILE, or else nothing."""
    name, equals, _ = source.partition("=")
    return name if equals and name.isidentifier() and not os.path.exists(source) else ""


def _bound(flag: str, values: list[str]) -> Any:
    bounds = {}
    for value in values:
        name, _, number = value.rpartition("=")
        try:
            bounds[name] = whole_in(number)
        except ValueError:
            raise PlanError(f"{flag} takes a whole number or NAME=NUMBER, not {value!r}.") from None
    if len(bounds) < len(values) or ("" in bounds and len(bounds) > 1):
        raise PlanError(f"Give {flag} once, or once for each size as NAME=NUMBER.")
    return bounds.get("", bounds)


def _labels(path: Path) -> Any:
    if path.suffix.lower() != ".npy":
        return [label for line in text_lines(path) if (label := line.strip())]
    try:
        return np.load(path)
    except (ValueError, EOFError) as error:
        raise PlanError(f"{path} is no whole array of numbers or texts: {error}") from error


def _cost(cost: str | None, power: float | None, sizes: Any) -> Any:
    names = list(sizes) if isinstance(sizes, dict) else []
    if cost is not None and cost not in names and cost.lower().endswith(".npy"):
        try:
            stored = np.load(cost)
            return stored if power is None else stored.astype(np.float64) ** power
        except (ValueError, EOFError) as error:
            raise PlanError(f"{cost} is no whole array of numbers: {error}") from error
    if power is None:  # a plan opens a saved cost itself
        return cost
    if cost not in (names or [None, "size"]):
        raise PlanError(f"--cost-power needs --cost to name one of the sizes {names or ['size']}.")
    return lambda given: (given[cost] if names else given).astype(np.float64) ** power
