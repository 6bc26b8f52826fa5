"""Edit the code that decides batches, one token at a time, and see whether the corpus notices.

    python scripts/mutate.py --constants       # halve each constant of algorithm 1
    python scripts/mutate.py --mutants 100     # a seeded sample of Cosmic Ray's mutations

Edits are made in a copy of the package. An edit that survives either changes no batch, such as
`>` for `>=` on values that never tie, or shows that the corpus needs a case.
"""

import argparse
import ast
import difflib
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import deciding
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

SECONDS = 240  # after which a mutant counts as an endless loop
# Most of these only raise a TypeError, which would make the corpus look better than it is.
TOO_EASY = (
    "Is",
    "Pow",
    "BitOr",
    "BitAnd",
    "BitXor",
    "Shift",
    "_Mod",
    "_Div",
    "Decorator",
    "Exception",
)
CHECK = (
    "import corpus, sys\n"
    "entries = {entry['name']: entry for entry in corpus.entries()}\n"
    "for name in sys.argv[1:]: corpus.check(entries[name])"
)
Mutant = tuple[Path, str, list[str]]  # a file, its new text, and the cases that could notice


def sampled(count: int, seed: int) -> Iterator[Mutant]:
    _, reached = deciding.measure()
    names = [name for name in plugins.operator_names() if not any(s in name for s in TOO_EASY)]
    kinds = [kind for kind in map(plugins.get_operator, sorted(names)) if not kind.arguments()]
    places = []
    for path in deciding.files():
        nodes, exempt = list(ast_nodes(get_ast(path.read_text()))), deciding.exempt_lines(path)
        for operator in (kind() for kind in kinds):
            lines = (start[0] for node in nodes for start, _ in operator.mutation_positions(node))
            for occurrence, line in enumerate(lines):
                if line not in exempt and reached.get((path, line)):
                    places.append((path, operator, occurrence, line))
    for path, operator, occurrence, line in random.Random(seed).sample(places, count):
        yield path, mutate_code(path.read_text(), operator, occurrence), reached[path, line]


def halved_constants() -> Iterator[Mutant]:
    import corpus

    path = deciding.PACKAGE / "planning" / "base" / "_pinned.py"
    text = path.read_text()
    tree = ast.parse(text.partition("# Algorithm 2")[0])
    entries = sorted(corpus.entries(), key=corpus.is_large)
    for target in (node.targets[0] for node in tree.body if isinstance(node, ast.Assign)):
        for name in (node.id for node in ast.walk(target) if isinstance(node, ast.Name)):
            is_sequence = name == "LADDER" or name.endswith("_KEY")
            half = f"{name}[: len({name}) // 2]" if is_sequence else f"type({name})({name} / 2)"
            yield path, f"{text}{name} = {half}\n", [entry["name"] for entry in entries]


def is_noticed(mutant: Mutant, copy: Path) -> bool:
    path, text, cases = mutant
    edited = copy / path.relative_to(deciding.PACKAGE.parent)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(copy), str(deciding.ROOT / "tests")]),
        "PYTHONDONTWRITEBYTECODE": "1",
        "EVENBATCH_COMPILE": "auto",
    }
    edited.write_text(text)
    try:
        command = [sys.executable, "-c", CHECK, *cases]
        return bool(
            subprocess.run(
                command, env=environment, capture_output=True, timeout=SECONDS
            ).returncode
        )
    except subprocess.TimeoutExpired:
        return True
    finally:
        shutil.copy(path, edited)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--constants", action="store_true")
    parser.add_argument("--mutants", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    mutants = list(
        halved_constants() if arguments.constants else sampled(arguments.mutants, arguments.seed)
    )
    noticed = 0
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(deciding.PACKAGE, Path(folder, "evenbatch"))
        path, _, cases = mutants[0]
        if is_noticed((path, path.read_text(), cases), Path(folder)):
            sys.exit("The corpus fails without any edit.")
        for mutant in mutants:
            if is_noticed(mutant, Path(folder)):
                noticed += 1
                continue
            changes = difflib.unified_diff(
                mutant[0].read_text().splitlines(), mutant[1].splitlines(), n=0
            )
            print(f"Survived in {mutant[0].name}:", *list(changes)[3:], sep="\n  ", flush=True)
    print(f"The corpus noticed {noticed} of {len(mutants)} edits.")


if __name__ == "__main__":
    main()
