"""A new version of a trainer shows here what is new in it."""

import pytest

from contract import audit, runs
from contract.places import places_in
from contract.promises import Trial
from contract.row import Row
from contract.rows import HERE, TRAINERS


def rows_beside(trainer):
    """Those of all trainers that share this one's adapter."""
    adapter = runs.adapter_name(trainer)
    return [row for row in HERE if runs.adapter_name(row.trainer) == adapter]


def names_in(settings):
    for name, value in settings.items():
        yield name
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, dict):
                yield from names_in(part)
            elif name == "_target_":
                yield part.rpartition(".")[2]


@pytest.mark.parametrize("trainer", [name for name in TRAINERS if name in audit.UNRELATED])
def test_every_setting_is_tested_refused_or_unrelated(trainer):
    rows = rows_beside(trainer)
    offered = set(runs.adapter_of(rows[0]).settings())
    in_rows = {name for row in rows for name in (*names_in(row.settings), *row.covers)}
    listed = {*audit.UNRELATED[trainer].split(), *audit.UNTESTED.get(trainer, "").split()}
    assert sorted(offered - in_rows - listed) == [], "read what these do, and give each its place"
    assert sorted(listed - offered) == [], "these are no settings any more"


@pytest.mark.parametrize("trainer", [name for name in TRAINERS if name in audit.PLACES])
def test_every_place_that_loads_or_calls_the_model_has_a_row_or_a_reason(trainer):
    """That the row goes through the place is checked when it runs."""
    files, known = audit.PLACES[trainer]
    assert places_in(*files) == set(known)
    named = set(map(audit.row_in, known.values())) - {None}
    assert named <= {row.name for row in rows_beside(trainer)}


@pytest.mark.parametrize("row", [row for row in HERE if row.id == "lightning: clipping"])
def test_a_row_that_misses_its_place_fails(row, tmp_path):
    """Under manual optimisation, Lightning never gets to its automatic step."""
    manual = Row(
        row.trainer, row.name, twist="manual", mode="count", ranks=1, no_restart="not needed"
    )
    with pytest.raises(AssertionError, match=r"never entered .*automatic.py: _training_step"):
        Trial(manual, tmp_path, runs.preload_for(HERE)).check()
