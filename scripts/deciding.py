"""The source lines that decide batches, and the cases of the golden corpus that reach each.

`python scripts/deciding.py` fails if the corpus misses such a line.
"""

import ast
import collections
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import coverage

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "c00ea34"
PACKAGE = ROOT / "src" / "evenbatch"
sys.path.insert(0, str(ROOT / "tests"))

# Every other file of the planner decides batches, so a new one is measured unless it is listed.
DECIDE_NOTHING = {
    *("__init__", "_tuning", "_jit", "_compiler", "_machine_code", "_sorting", "_sorting_kernels"),
    *("_plan", "_view", "_options", "_checks", "_columns", "_grouping", "_loss_weights", "_stats"),
    *("_saving", "_state", "_witness", "_pickling", "_conflicts", "_memory"),
    *("_ahead", "_threads", "_forms", "_in_order", "_arguments", "_cores"),
}
# Cases reach these only compiled, where no line can be traced.
ALWAYS_COMPILED = {"_sweep_kernels", "_run_kernels", "_merged_kernels"}
REFUSALS = (
    "raise PlanError",
    "raise AssertionError",
    "raise fitting.refusal",
    "raise refusal",
    "raise max(refusals",
    "warnings.warn",
)
# Functions beside the deciding ones that only store, check or compare.
DECIDE_NOTHING_EITHER = {
    *("from_arrays", "as_arrays", "cost_digest", "segment", "segments", "batches_in"),
    *("check_company", "_refuse_possible_fillers", "is_slow_in_algorithm_1"),
    *("runs_are_independent", "run_starts"),
    *("formula_of", "__str__", "save", "load", "_is_saved_cost"),
    "history",  # it only repeats `continued` for each earlier segment
}
MARK = "# not pinned"  # on a statement that no known input reaches, with the reason
MOST_MARKED = 30  # lines


def files() -> list[Path]:
    planner = sorted((PACKAGE / "planning").rglob("*.py"))
    skipped = DECIDE_NOTHING | ALWAYS_COMPILED
    return [path for path in planner if path.stem not in skipped]


def ends_in_error(node: ast.If | ast.ExceptHandler, lines: list[str]) -> bool:
    return lines[node.body[-1].lineno - 1].strip().startswith("raise PlanError")


def statements_in(path: Path) -> Iterator[tuple[ast.AST, set[int], list[str]]]:
    """Each statement, its lines, and all lines of the file."""
    text = path.read_text()
    lines = text.splitlines()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, (ast.stmt, ast.ExceptHandler)):
            yield node, set(range(node.lineno, (node.end_lineno or node.lineno) + 1)), lines


def idle_lines(path: Path) -> set[int]:
    """Those that decide nothing: of errors, of warnings and of the listed functions."""
    idle = set()
    for node, own, lines in statements_in(path):
        if isinstance(node, ast.FunctionDef):
            is_wording = node.name.endswith(("words", "refusal", "witness"))
            idle |= own if is_wording or node.name in DECIDE_NOTHING_EITHER else set()
        elif isinstance(node, (ast.If, ast.ExceptHandler)) and ends_in_error(node, lines):
            idle.update(range(node.lineno, (node.body[-1].end_lineno or 0) + 1))
        elif (
            lines[node.lineno - 1].strip().startswith(REFUSALS)
            or lines[node.lineno - 1].strip() == "raise"
        ):
            idle |= own
    return idle


def marked_statements(path: Path) -> list[set[int]]:
    """The lines of each statement that has the mark on its first line, or above it."""
    return [
        own
        for node, own, lines in statements_in(path)
        if MARK in lines[node.lineno - 1] or lines[node.lineno - 2].strip().startswith(MARK)
    ]


def exempt_lines(path: Path) -> set[int]:
    return idle_lines(path).union(*marked_statements(path))


def is_quick(entry: dict) -> bool:
    """Whether a case can do without the compiler."""
    import corpus

    slow = {"chunks", "num_samples"} & entry["options"].keys() and not entry.get("interpreted")
    return not corpus.is_large(entry) and not slow


def measure() -> tuple[coverage.Coverage, dict[tuple[Path, int], list[str]]]:
    """The coverage of the corpus, and for each line the cases that reach it, quickest first."""
    tracer = coverage.Coverage(data_file=None, include=[str(path) for path in files()])
    tracer.start()
    import corpus
    import stream_corpus

    logging.getLogger("evenbatch").addHandler(logging.NullHandler())
    seconds = {}
    for entry in corpus.entries():
        tracer.switch_context(entry["name"])
        if is_quick(entry):  # the tracer sees a kernel's lines only where it is interpreted
            os.environ["EVENBATCH_COMPILE"] = "never"
            epochs = dict(list(entry["recorded"]["epochs"].items())[:2])
            recorded = {**entry["recorded"], "epochs": epochs, "restarts": []}
            corpus.check({**entry, "recorded": recorded})
        os.environ["EVENBATCH_COMPILE"] = "always"
        start = time.perf_counter()
        corpus.check(entry)
        seconds[entry["name"]] = time.perf_counter() - start
    for entry in stream_corpus.entries():
        tracer.switch_context(entry["name"])
        os.environ["EVENBATCH_COMPILE"] = "never"  # so that their own kernels are traced
        start = time.perf_counter()
        stream_corpus.check(entry)
        seconds[entry["name"]] = time.perf_counter() - start
    tracer.stop()
    reached = collections.defaultdict(list)
    for path in files():
        for line, names in tracer.get_data().contexts_by_lineno(str(path)).items():
            reached[path, line] = sorted(filter(None, names), key=seconds.get)
    return tracer, reached


def rewritten_golden_files() -> list[str]:
    """Those that have lost or changed a line since the first release."""
    found = []
    for command in (["log", "--format=", f"{RELEASE}.."], ["diff", "HEAD"]):
        arguments = ["git", *command, "--numstat", "--diff-filter=MD", "--", "tests/golden"]
        done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            print("This checkout has no history, so rewritten golden files are not looked for.")
        rows = (line.split("\t") for line in done.stdout.splitlines())
        found += [name for _, removed, name in rows if removed != "0"]
    return found


def main() -> int:
    if rewritten := rewritten_golden_files():
        print("Golden files may only grow, but these were rewritten:", *rewritten)
        return 1
    tracer, _ = measure()
    total, marked, faults = 0, 0, []
    for path in files():
        _, statements, _, missing, _ = tracer.analysis2(str(path))
        unreached, name = set(missing) - idle_lines(path), path.relative_to(ROOT)
        total += len(set(statements) - idle_lines(path))
        marked += len(unreached & exempt_lines(path))
        faults += [f"{name}:{line}: not reached" for line in sorted(unreached - exempt_lines(path))]
        stale = [min(own) for own in marked_statements(path) if not own & unreached]
        faults += [f"{name}:{line}: is pinned, so remove the mark" for line in stale]
    if marked > MOST_MARKED:
        faults.append(f"More than {MOST_MARKED} lines are marked. Record cases that reach some.")
    print(
        *faults, f"{total:,} lines decide batches, and {marked} are marked as not pinned.", sep="\n"
    )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
