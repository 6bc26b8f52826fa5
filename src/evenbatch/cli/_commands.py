"""What `evenbatch plan` and `evenbatch index` do, once `_flags` has parsed their arguments.

Both read sizes with the package `sizes`. `plan` then makes a `Plan`, and has `report` describe it.
"""

import argparse
import json
import os
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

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

# The job that is planned where the user describes none.
_USUAL_ENTRIES = 512
_USUAL_RANKS = 8
_EXAMPLE_CAP = 1024  # atoms
_NO_NAME = ""  # of a source or a bound that is not written NAME=...
# The flags that are arguments of `Chunks`, and those that are arguments of `read_sizes`.
_CHUNK_OPTIONS = ("in_memory", "loader_workers", "short_batches")
_READING_OPTIONS = (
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


class _Samples(NamedTuple):
    """The samples to plan, and what the report says about them."""

    sizes: Any  # an array, or a dict of arrays by name
    counts: list[int]  # the samples of each source, if those are to be mixed
    description: str  # of what was read
    title: str


def plan(arguments: argparse.Namespace) -> None:
    """Run `evenbatch plan`: read the sizes, plan an epoch, and print a report of it."""
    _refuse_idle_flags(arguments)
    mixes = bool(arguments.weights or arguments.one_source_per_batch)
    # Without files to read, the built-in example is planned.
    samples = _users_samples(arguments, mixes) if arguments.sources else _example(arguments)
    options = _plan_options(arguments)
    planned = Plan(
        samples.sizes,
        cost=_cost(arguments.cost, arguments.cost_power, samples.sizes),
        groups=arguments.groups and _labels(Path(arguments.groups)),
        weights=arguments.weights,
        sources=samples.counts if mixes else None,
        drop_last=arguments.drop_last,
        **options,
    )
    survey = Survey(view_of(planned), arguments.epoch, source=samples.description)
    if arguments.html:
        html.write_page(Path(arguments.html), html.as_page(survey, samples.title))
    if arguments.json:
        print(json.dumps(text.as_data(survey), indent=2))
    else:
        print(text.as_text(survey, samples.title))


def _users_samples(arguments: argparse.Namespace, mixes: bool) -> _Samples:
    """Read the user's sources. Flags that follow from the others are filled in on `arguments`."""
    title = " ".join(arguments.sources)
    reading = _reading_options(arguments)
    if arguments.padded_per and not _has_mode(arguments):
        title += _assume_a_job(arguments)
    if not any(map(_name_of, arguments.sources)):
        caps = _parse_bound("--max-total", arguments.max_total) if arguments.max_total else None
        reading["measure"] = measure_for_caps(
            reading["measure"], arguments.cutoff, caps, arguments.padded_per
        )
    sizes, counts, description = _read_sources(arguments.sources, reading, apart=mixes)
    if isinstance(reading["measure"], (list, tuple)) and not arguments.cost:
        arguments.cost = usual_cost(sizes, arguments.padded_per)
    return _Samples(sizes, counts, description, title)


def _example(arguments: argparse.Namespace) -> _Samples:
    """Return the built-in example's sizes. If no mode is given, fill one in on `arguments`."""
    histogram = resources.files("evenbatch").joinpath("mptrj_histogram.json")
    example = json.loads(histogram.read_text())
    sizes = np.repeat(np.array(example["size"], np.uint16), example["count"])
    if not _has_mode(arguments):
        arguments.max_total = [str(_EXAMPLE_CAP)]
        if arguments.num_replicas is None:
            arguments.num_replicas = _USUAL_RANKS
    title = f"Example: {example['title']} ({example['credit']})"
    return _Samples(sizes, [len(sizes)], "the built-in histogram (atoms)", title)


def _has_mode(arguments: argparse.Namespace) -> bool:
    """Return whether a flag says how large batches are, such as --max-total or --batch-size."""
    return any(getattr(arguments, mode) is not None for mode in MODES)


def _plan_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Turn the flags that were given into the keyword arguments of `Plan`."""
    flags = {name: getattr(arguments, name) for name in Options.declared()}
    options = {name: value for name, value in flags.items() if value is not None}
    for name in ("max_total", "min_total"):
        if name in options:
            bound = _parse_bound("--" + name.replace("_", "-"), options[name])
            if arguments.padded_per and isinstance(bound, int):  # a plain bound is on the entries
                bound = {arguments.padded_per: bound}
            options[name] = bound
    chunk_options = {name: options.pop(name) for name in _CHUNK_OPTIONS if name in options}
    if arguments.samples_per_chunk is not None:
        options["chunks"] = Chunks(arguments.samples_per_chunk, **chunk_options)
    return options


def _assume_a_job(arguments: argparse.Namespace) -> str:
    """Fill in a usual cap and number of ranks on `arguments`, and return words that name them."""
    arguments.max_total = [f"{arguments.padded_per}={_USUAL_ENTRIES}"]
    arguments.num_replicas = arguments.num_replicas or _USUAL_RANKS
    arguments.oversize = arguments.oversize or "alone"
    return f", taking --max-total {arguments.max_total[0]} --ranks {arguments.num_replicas}"


def _refuse_idle_flags(arguments: argparse.Namespace) -> None:
    """Raise `PlanError` for a flag that has no effect without another argument."""
    if arguments.samples_per_chunk is None:
        _refuse_flags(arguments, _CHUNK_OPTIONS, without="--samples-per-chunk")
    if not arguments.sources:
        _refuse_flags(arguments, _READING_OPTIONS, without="a SOURCE")


def _refuse_flags(arguments: argparse.Namespace, names: tuple[str, ...], without: str) -> None:
    """Raise `PlanError` if one of these flags is given. `without` is the argument that it lacks."""
    for name in names:
        if getattr(arguments, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise PlanError(f"{flag} has no effect without {without}. Add that, or remove it.")


def index(arguments: argparse.Namespace) -> None:
    """Run `evenbatch index`: store the sizes of each column, and export them if that is asked."""
    reading = _reading_options(arguments)
    columns = columns_in(reading.pop("column"), arguments.output)
    if arguments.fairchem:
        if len(columns) > 1:
            raise PlanError("--fairchem stores one column, as natoms. Give --column once.")
        if "neighbors" in (arguments.measure or ""):
            raise PlanError("fairchem's metadata has atoms and edges. Give --measure atoms,edges.")
        reading["order"] = reading["order"] or "fairchem"
    for column in columns:
        reading["column"] = column
        scan = scanned(arguments.sources, **reading, index=arguments.output or True, renew=True)
        sizes = joined(scan.pieces)
        # Only a scan for several sizes names them.
        by_measure = by_name(sizes, scan.names) if scan.names else {arguments.measure: sizes}
        first = next(iter(by_measure.values()))
        print(
            f"{len(first):,} sizes from {first.min():,} to {first.max():,}; "
            f"{scan.read:,} file(s) read"
        )
        print(text.printable(f"Sizes: {describe(shown(arguments.sources), scan.notes.values())}"))
        print(text.printable(f"Index: {scan.stored}"))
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


def _reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Turn the flags about sources into the keyword arguments of `read_sizes`."""
    reading = {option: getattr(arguments, option) for option in _READING_OPTIONS}
    if len(arguments.column or ()) == 1:
        reading["column"] = arguments.column[0]
    if "," in (arguments.measure or ""):
        reading["measure"] = arguments.measure.split(",")
    return reading


def _without_edges(reading: dict[str, Any]) -> dict[str, Any]:
    """Return these reading options without the search for neighbours."""
    return {**reading, "measure": None, "cutoff": None, "max_neighbors": None}


def _read_sources(
    sources: list[str], reading: dict[str, Any], apart: bool
) -> tuple[Any, list[int], str]:
    """Read the sizes of the command's sources. With `apart`, each source is read on its own.

    Returns:
        The sizes: one array, or a dict for several columns, measures or sources written NAME=FILE.
        The number of samples in each source if `apart`, or else in all of them.
        A line that says what was read.
    """
    paths_by_name = _paths_by_name(sources)
    several = any(isinstance(reading[option], (list, tuple)) for option in ("column", "measure"))
    if several and _NO_NAME not in paths_by_name:
        raise PlanError("Several columns name their sizes themselves. Remove each NAME=.")
    searched_names = {"edges", "neighbors"} & set(paths_by_name)
    sizes: dict[str, Any] = {}
    descriptions = []
    for name, paths in paths_by_name.items():
        options = reading
        if searched_names and name not in searched_names:
            # Beside edges=FILE, the flags for the search of neighbours apply only to that.
            options = _without_edges(reading)
        parts = []
        for source in paths if apart else [paths]:
            part, description = described_sizes(source, **options)
            parts.append(part if isinstance(part, dict) else {name: part})
            descriptions.append(description)
        for key in parts[0]:
            sizes[key] = joined([part[key] for part in parts])
    counts = [len(next(iter(part.values()))) for part in parts]
    return sizes.get(_NO_NAME, sizes), counts, "; ".join(descriptions)


def _paths_by_name(sources: list[str]) -> dict[str, list[str]]:
    """Group sources written NAME=FILE by their name. All must have a name, or none."""
    paths: dict[str, list[str]] = {}
    for source in sources:
        name = _name_of(source)
        path = source.removeprefix(f"{name}=") if name else source
        paths.setdefault(name, []).append(path)
    if _NO_NAME in paths and len(paths) > 1:
        raise PlanError(f"Name every source or none: {paths[_NO_NAME][0]} needs a NAME= before it.")
    return paths


def _name_of(source: str) -> str:
    """Return the NAME of a source written NAME=FILE, unless a file has that whole name."""
    name, equals, _ = source.partition("=")
    if equals and name.isidentifier() and not os.path.exists(source):
        return name
    return _NO_NAME


def _parse_bound(flag: str, values: list[str]) -> Any:
    """Parse the values of --max-total or --min-total: one number, or a dict from NAME=NUMBER."""
    bounds = {}
    for value in values:
        name, _, number = value.rpartition("=")
        try:
            bounds[name] = whole_in(number)
        except ValueError:
            raise PlanError(f"{flag} takes a whole number or NAME=NUMBER, not {value!r}.") from None
    if len(bounds) < len(values) or (_NO_NAME in bounds and len(bounds) > 1):
        raise PlanError(f"Give {flag} once, or once for each size as NAME=NUMBER.")
    return bounds.get(_NO_NAME, bounds)


def _labels(path: Path) -> Any:
    """Read the file of --groups: a .npy array, or text with one label on each line."""
    if path.suffix.lower() != ".npy":
        labels = (line.strip() for line in text_lines(path))
        return [label for label in labels if label]
    try:
        return np.load(path)
    except (ValueError, EOFError) as error:
        raise PlanError(f"{path} is no whole array of numbers or texts: {error}") from error


def _cost(cost: str | None, power: float | None, sizes: Any) -> Any:
    """Turn --cost and --cost-power into the `cost` of a `Plan`.

    That is an array from a .npy file, a size's name or a saved cost's path as it was given, or a
    function that raises a size to the power.
    """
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
    if names:
        return lambda columns: columns[cost].astype(np.float64) ** power
    return lambda column: column.astype(np.float64) ** power
