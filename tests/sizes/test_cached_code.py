"""A cached scan holds as long as the code that can decide a size is the same."""

import importlib
import sys

import pytest

from evenbatch import sizes_of

HELPERS = """
WIDTH = 190
def cut(length): return min(length, WIDTH)
def plot(): return 1
class Base:
    def inherited(self, length): return length + 0
class Tokenizer:
    def split(self, length): return length * 1
"""
DATASET = """
import functools, os
import helpers
from helpers import Base, Tokenizer

def spread(length): return length - 0

class Data(Base):
    EXTRA = 0
    def __init__(self): self.tokenizer, self.kind = Tokenizer(), "text"
    def __len__(self): return 1000
    def __getitem__(self, index):
        os.environ["LOADS"] = str(int(os.environ["LOADS"]) + 1)
        return [0] * self.encode(index)
    def encode(self, index):
        from late import imported
        length = 10 + index * 7 % 150 + (index % 40 == 9) * (0 + self.EXTRA + self.margin)
        length = [spread(n) for n in [self.tokenizer.split(self.inherited(length))]][0]
        return helpers.cut(self.static(imported(length)))
    @property
    def margin(self): return 00
    @staticmethod
    @functools.cache
    def static(length): return length // 1
    def describe(self): return "a"
"""
SOURCES = {"helpers": HELPERS, "dataset": DATASET, "late": "def imported(n): return n | 0"}


@pytest.fixture
def scan(tmp_path, monkeypatch):
    """A new run of the user's program, after an edit: its sizes, and the samples it loaded."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(old="", new="", **options):
        assert old in "".join(SOURCES.values())
        for name, source in SOURCES.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new) if old else source)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        monkeypatch.setenv("LOADS", "0")
        module = importlib.import_module("dataset")
        return sizes_of(module.Data(), len, workers=1, **options), int(module.os.environ["LOADS"])

    yield run
    for name in SOURCES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(0 + self", "(20 + self"),
        ("EXTRA = 0", "EXTRA = 2"),
        ("return 00", "return 3"),
        ("WIDTH = 190", "WIDTH = 191"),
        ("min(length, WIDTH)", "min(length, WIDTH + 1)"),
        ("length + 0", "length + (length == 17)"),
        ("length * 1", "length + (length == 17)"),
        ("length - 0", "length + (length == 17)"),
        ("length // 1", "length + (length == 17)"),
        ("n | 0", "n + (n == 17)"),
    ],
)
def test_an_edit_to_code_that_is_reached_gives_a_new_scan(scan, old, new):
    scan()
    sizes, loads = scan(old, new)
    assert loads >= 1000
    assert sizes.tolist() == scan(old, new, cache=False)[0].tolist()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('return "a"', 'return "b"'),
        ("return 1\n", "return 2\n"),
        ("class Data(Base):", "# A comment\n\ndef new(): pass\nclass Data(Base):"),
    ],
)
def test_an_unrelated_edit_keeps_the_cache(scan, old, new):
    scan()
    assert scan(old, new)[1] < 20
