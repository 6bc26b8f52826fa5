"""The manual's examples run, and its links lead somewhere."""

import re

import launch
import pytest

import evenbatch
from evenbatch.sizes import _registry

PAGES = [launch.ROOT / "README.md", *sorted((launch.ROOT / "docs").glob("*.md"))]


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
