"""Compare what the ranks are about to do."""

from typing import Any

from ..support import PlanError, gathered, is_started

_HINTS = {
    "seed": "Pass the same seed on every rank, without adding the rank.",
    "samples": "The ranks see different data: give each the whole dataset.",
    "sizes": "Some rank has other files, another order or a stale index: make the sizes again.",
    "epoch": "Call set_epoch on every rank.",
    "position": "Load the same state on every rank.",
}


def check_agreement(facts: dict[str, Any], rank: int, group: Any) -> None:
    if facts["num_replicas"] > 1 and not is_started():
        raise PlanError("check_ranks needs torch.distributed: call init_process_group first.")
    everyone = gathered((rank, facts), group)
    problems = []
    for name in sorted({name for _, theirs in everyone for name in theirs}):
        holders: dict[str, list[int]] = {}
        for process, (_, theirs) in enumerate(everyone):
            holders.setdefault(str(theirs.get(name)), []).append(process)
        if len(holders) > 1:
            shown = [f"{value} on {_some(where)}" for value, where in list(holders.items())[:4]]
            hint = _HINTS.get(name, "Pass the same on every rank.")
            problems.append(f"{name} is {', '.join(shown)}. {hint}")
    missing = sorted(set(range(facts["num_replicas"])) - {rank for rank, _ in everyone})
    if missing and not problems:
        problems.append(f"Nobody takes the batches of {_some(missing)}. Pass each its own rank.")
    if problems:
        raise PlanError("The ranks' samplers differ:\n" + "\n".join(f"  {p}" for p in problems))


def _some(ranks: list[int]) -> str:
    return (
        f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:4]))}{', ...' * (len(ranks) > 4)}"
    )
