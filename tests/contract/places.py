"""Find the functions in a trainer's source that build a loader or call the model."""

import ast
import importlib.util
import re
from pathlib import Path

BUILDS_OR_CALLS = re.compile(
    r"([\w.]+\.)?(\w*DataLoader|build_\w+_dataloaders|prepare_data_loader|evaluate_model"
    r"|(ref_|foundation_)?model(\.forward|\.generate)?)\("
    # Lightning and NequIP go through the user's hooks.
    r"|_request_dataloader|_update_dataloader\(|instantiate\(dataloader|self\(batch"
    r"|call\._call_strategy_hook\(trainer, (hook_name|'\w+_step')"
)


def places_in(package, *patterns):
    """Such as "tools/train.py: evaluate", for the package's files that match a pattern."""
    (folder,) = map(Path, importlib.util.find_spec(package).submodule_search_locations)
    found = set()
    for path in {path for pattern in patterns for path in folder.glob(pattern)}:
        for name, function in _functions(ast.parse(path.read_text())):
            calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
            if any(BUILDS_OR_CALLS.match(ast.unparse(call)) for call in calls):
                found.add(f"{path.relative_to(folder)}: {name}")
    return found


def _functions(module):
    for node in module.body:
        members = node.body if isinstance(node, ast.ClassDef) else [node]
        yield from ((part.name, part) for part in members if isinstance(part, ast.FunctionDef))
