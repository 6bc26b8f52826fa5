"""Find a trainer's functions that build a loader or call the model, and see a row enter them."""

import ast
import importlib.util
import re
import sys
from pathlib import Path

from contract import audit, runs

BUILDS_OR_CALLS = re.compile(
    r"([\w.]+\.)?(\w*DataLoader|build_\w+_dataloaders|prepare_data_loader|evaluate_model"
    r"|(ref_|foundation_)?model(\.forward|\.generate)?)\("
    # Lightning and NequIP go through the user's hooks.
    r"|_request_dataloader|_update_dataloader\(|instantiate\(dataloader|self\(batch"
    r"|call\._call_strategy_hook\(trainer, (hook_name|'\w+_step')"
)


def places_in(package, *patterns):
    """Such as "tools/train.py: evaluate", for the package's files that match a pattern."""
    folder = _folder_of(package)
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return {f"{path.relative_to(folder)}: {name}" for path in paths for name, _ in _found_in(path)}


def claims_on(row):
    """Return each place that the audit gives to this row, with whether the row must enter it."""
    claims = {}
    for trainer, ((package, *_), known) in audit.PLACES.items():
        if runs.adapter_name(trainer) == runs.adapter_name(row.trainer):
            for place, claim in known.items():
                if audit.row_in(claim) == row.name:
                    claims[package, place] = not isinstance(claim, audit.Avoided)
    return claims


def note_entries(row, note):
    """Note each call of a function that has the name of one of the row's places.

    It traces calls, since a wrapper would miss the names that other modules have bound, and would
    change the stack. Rows that the audit does not name are not traced.
    """
    names = {place.rpartition(": ")[2] for _, place in claims_on(row)}
    seen = set()

    def on_call(frame, *_):
        code = frame.f_code
        if code.co_name in names and code not in seen:
            seen.add(code)
            note("entered", file=code.co_filename, name=code.co_name, line=code.co_firstlineno)

    if names:
        sys.settrace(on_call)


def check_entries(row, entries):
    """`entries` are the notes of all of the row's runs."""
    entered = {(Path(e["file"]), e["name"], e["line"]) for e in entries}
    wrong = []
    for (package, place), must_enter in claims_on(row).items():
        file, name = place.split(": ")
        path = _folder_of(package) / file
        lines = [line for found, line in _found_in(path) if found == name]
        if any((path, name, line) in entered for line in lines) != must_enter:
            wrong.append(f"{'never entered' if must_enter else 'entered'} {place}")
    assert not wrong, f"against the audit, the row {' and '.join(wrong)}"


def _folder_of(package):
    (folder,) = importlib.util.find_spec(package).submodule_search_locations
    return Path(folder)


def _found_in(path):
    """Yield the name and the first line of each such function in a file."""
    for name, function in _functions(ast.parse(path.read_text())):
        calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
        if any(BUILDS_OR_CALLS.match(ast.unparse(call)) for call in calls):
            yield name, min(node.lineno for node in (function, *function.decorator_list))


def _functions(module):
    for node in module.body:
        members = node.body if isinstance(node, ast.ClassDef) else [node]
        yield from ((part.name, part) for part in members if isinstance(part, ast.FunctionDef))
