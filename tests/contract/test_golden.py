"""A release's checkpoint goes on with the steps that the release took from it."""

import pytest

from contract import golden


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "path"),
    [pytest.param(r, p, id=f"{p.parent.name} {r.id}") for r, p in golden.archives()],
)
def test_a_checkpoint_goes_on(row, path, tmp_path):
    golden.check(row, path, tmp_path)
