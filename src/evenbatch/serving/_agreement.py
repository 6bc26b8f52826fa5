"""Compare what the ranks are about to do."""

from typing import Any

from ..support import PlanError, gathered, is_started

_SHOWN = 4  # ranks or values in a message
_HINTS = {
    "seed": "Pass the same seed on every rank, without adding the rank.",
    "samples": "The ranks see different data: give each the whole dataset.",
    "sizes": "Some rank has other files, another order or a stale index: make the sizes again.",
    "epoch": "Call set_epoch on every rank.",
    "position": "Load the same state on every rank.",
}


def check_agreement(facts: dict[str, Any], rank: int, group: Any) -> None:
    """Raise `PlanError` on every process of `group` if their `facts` differ. It is a collective."""
    if facts["num_replicas"] > 1 and not is_started():
        raise PlanError("check_ranks needs torch.distributed: call init_process_group first.")
    everyone = gathered((rank, facts), group)
    problems = []
    for name in sorted({name for _, theirs in everyone for name in theirs}):
        holders: dict[str, list[int]] = {}
        for process, (_, theirs) in enumerate(everyone):
            holders.setdefault(str(theirs.get(name)), []).append(process)
        if len(holders) > 1:
            shown = [f"{value} on {_some(where)}" for value, where in holders.items()][:_SHOWN]
            hint = _HINTS.get(name, "Pass the same on every rank.")
            problems.append(f"{name} is {', '.join(shown)}. {hint}")
    missing = sorted(set(range(facts["num_replicas"])) - {rank for rank, _ in everyone})
    if missing and not problems:
        problems.append(f"Nobody takes the batches of {_some(missing)}. Pass each its own rank.")
    if problems:
        raise PlanError("The ranks' samplers differ:\n" + "\n".join(f"  {p}" for p in problems))


def _some(ranks: list[int]) -> str:
    """Name a few ranks, such as "ranks 0, 1, 2, 3, ..."."""
    shown = [str(rank) for rank in ranks[:_SHOWN]]
    if len(ranks) > _SHOWN:
        shown.append("...")
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(shown)}"
