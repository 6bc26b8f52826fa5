"""Rows in which the trainer is watched, or plans with a learnt cost. Neither changes a promise."""

import launch

from contract.row import Row

REPORT = r"Measured on \d+ steps of 2 ranks|Too little was seen: [12] step"
WATCHED = {"warns": REPORT, "elastic": True}
COST = {"cost": str(launch.ROOT / "tests/golden/cost_v1.json"), "max_edges": 600}

ROWS = [
    row
    for mode in ("cap", "count")
    for options in [{"name": f"watched, {mode}", "mode": mode, **WATCHED}]
    for row in (
        Row("trainer", twist="watched", **options),
        Row("lightning", twist="watched", **options),
        Row("nequip", twist="watched", ours=COST, **options),
        Row("mace", twist="from_yaml", ours=COST | {"watch": True}, **options),
        Row("metatrain", ours=COST | {"watch": True}, **options),
        Row("fairchem", ours=COST | {"watch": True, "cutoff": 3.0}, **options),
    )
]
ROWS += [
    Row("trainer", "watched, stream", twist="watched", source="stream", **WATCHED),
    Row("lightning", "watched, stream", twist="watched", source="stream", **WATCHED),
    Row("lightning", "watched, FSDP2", twist="watched", split={"fsdp": 2}, warns="is sharded"),
    Row(
        "lightning",
        "watched, second device",
        twist="watched",
        on_second_device=True,
        warns="no timing events",
    ),
]
