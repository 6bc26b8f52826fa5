"""The manual's examples run, its links lead somewhere, and imports point one way."""

import ast
import re
from importlib.util import resolve_name

import launch
import pytest

import evenbatch
from evenbatch.sizes import _registry

SOURCE = launch.ROOT / "src"
PAGES = [launch.ROOT / "README.md", *sorted((launch.ROOT / "docs").glob("*.md"))]
# A part may import only from earlier layers.
LAYERS = [
    ["_errors", "_callers", "_distributed", "_versions", "_lightning", "_batch_info"],
    ["_extras", "_checksums", "_writing", "_predictions"],
    ["_stored"],
    ["planning"],
    ["sizes", "report", "_ranks", "_agreement", "_course", "_collated"],
    ["calibration", "_state", "_position", "_spot_check"],
    ["_arguments", "_commands"],
    ["sampler", "cli"],
    ["loader", "compat", "__main__"],
    ["integrations", "__init__"],
]


def imports_of(path):
    package = ".".join(path.relative_to(SOURCE).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    layer = {part: number for number, parts in enumerate(LAYERS) for part in parts}
    for path in SOURCE.rglob("*.py"):
        part = path.relative_to(SOURCE).parts[1].removesuffix(".py")
        for name in imports_of(path):
            library, other, *_ = *name.split("."), None
            assert part != "planning" or library != "torch", path
            if library == "evenbatch" and other not in (part, "__version__"):
                assert layer[other] < layer[part], f"{path} imports {name}"


@pytest.mark.filterwarnings("error", "ignore:The fit of step times")  # which a busy machine spoils
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual(page, tmp_path, monkeypatch):
    """Blocks marked `python` are whole programs. Fragments are marked `py`, and must parse."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_registry, "_FORMATS", list(_registry._FORMATS))
    text = page.read_text()
    for kind, code in re.findall(r"```(python|py)\n(.*?)```", text, re.S):
        compiled = compile(code, str(page), "exec")
        if kind == "python":
            exec(compiled, {"__name__": "example"})
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", text):
        assert (page.parent / target).exists(), target
        if anchor:
            heading = anchor.replace("-", " ")
            assert re.search(f"^#+ {heading}$", (page.parent / target).read_text(), re.M | re.I)


def test_the_reference_has_every_public_name():
    reference = (launch.ROOT / "docs" / "api.md").read_text()
    for name in evenbatch.__all__:
        public = getattr(evenbatch, name)
        members = [m for m in vars(public) if m[0] != "_"] if isinstance(public, type) else []
        assert all(re.search(rf"\b{word}\b", reference) for word in [name, *members]), name
