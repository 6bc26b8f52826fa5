"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import ase.build
import ase.io
import launch
import pytest

import evenbatch
from evenbatch.sizes import _registry

PAGES = [launch.ROOT / "README.md", *sorted((launch.ROOT / "docs").glob("*.md"))]


def run_commands(script):
    """Those of evenbatch. The others install, or run benchmarks and other programs."""
    for line in script.replace("\\\n", " ").splitlines():
        if line.startswith("evenbatch "):
            launch.python("-m", *shlex.split(line, comments=True), cwd=Path.cwd())


@pytest.fixture(scope="module")
def training_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("manual") / "train.extxyz"
    ase.io.write(path, [ase.build.bulk("Cu") * (1 + n % 4, 1 + n % 5, 3) for n in range(400)])
    return path


@pytest.fixture
def training_files(training_file, tmp_path, monkeypatch):
    """The files that the manual's commands name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").mkdir()
    for folder in (".", "train"):
        shutil.copy(training_file, folder)


@pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:The fit of step times",  # which a busy machine spoils
)
@pytest.mark.usefixtures("training_files")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual(page, monkeypatch):
    """Blocks marked `python` run. One that imports nothing goes on from the one before.

    Fragments are marked `py`, and must parse.
    """
    monkeypatch.setattr(_registry, "_FORMATS", list(_registry._FORMATS))
    for kind, code in re.findall(r"```(python|py|bash)\n(.*?)```", page.read_text(), re.S):
        if kind == "bash":
            run_commands(code)
            continue
        compiled = compile(code, str(page), "exec")
        if kind == "python":
            if re.search("^(from|import) ", code, re.M):
                names = {"__name__": "example"}
            exec(compiled, names)


def test_the_links_of_the_readme():
    """Those of the manual are checked when its site is built."""
    links = re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", (launch.ROOT / "README.md").read_text())
    assert links
    for target, anchor in links:
        text = (launch.ROOT / target).read_text()
        assert not anchor or re.search(f"^#+ {anchor.replace('-', ' ')}$", text, re.M | re.I)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: evenbatch\.(\w+)$", (launch.ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(evenbatch.__all__)


def test_the_benchmarks_import_only_what_exists():
    text = "".join(path.read_text() for path in (launch.ROOT / "benchmarks").glob("*.py"))
    imports = set(re.findall(r"^ *((?:from|import) evenbatch.*)$", text, re.M))
    assert imports
    exec("\n".join(imports), {})
