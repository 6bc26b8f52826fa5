"""Checkpoints that a release wrote inside each trainer, with the steps that it took from them.

    EVENBATCH_RELEASE=CHECKOUT/src python -m contract.golden COMMIT [PATTERN]

records those that are missing for the trainers of this environment: the basic rows, or those whose
names match the pattern. Run it in `tests`.
"""

import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import launch

from contract import runs
from contract.promises import Trial
from contract.rows import HERE

FOLDER = launch.ROOT / "tests/golden/checkpoints"
STEPS = "steps.json"
# What the adapters make anew in each run, and what a restart does not read.
NOT_KEPT = r"cache|\.(xyz|yaml|log|txt|csv|png|err|out)$|^(train|valid)\d|training_args|\.hydra"


def archives():
    """For each archive of this environment's trainers: its row and its path."""
    return [(row, path) for row in HERE for path in sorted(FOLDER.glob(f"*/{name_of(row)}.zip"))]


def name_of(row):
    return re.sub(r"\W+", "_", row.id)


def record(row, path):
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(row, Path(scratch), runs.preload_for(HERE))
        trial.run("run", kill_after=trial.stop, momentum=0)
        kept = {
            name: file.read_bytes()
            for file in sorted(Path(scratch, "run").rglob("*"))
            if file.is_file()
            and not re.search(NOT_KEPT, name := str(file.relative_to(f"{scratch}/run")))
        }
        steps = trial.run("run", resumes=True, momentum=0).require_success().steps
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        for name, content in {**kept, STEPS: json.dumps(steps)}.items():
            archive.writestr(name, content)


def check(row, path, folder):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder / "run")
    trial = Trial(row, folder, runs.preload_for(HERE))
    rest = trial.run("run", resumes=True, momentum=0).require_success()  # as it was recorded
    assert rest.steps == json.loads((folder / "run" / STEPS).read_text())


if __name__ == "__main__":
    pattern = sys.argv[2] if sys.argv[2:] else "2 ranks$|^a memory limit$"
    for row in HERE:
        path = FOLDER / sys.argv[1] / f"{name_of(row)}.zip"
        if re.search(pattern, row.name) and row.elastic and not path.exists():
            try:
                record(row, path)
            except (AssertionError, IndexError):
                print(f"{row.id}: the release cannot run it")
