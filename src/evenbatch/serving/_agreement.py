"""Compare what the ranks are about to do."""

from collections.abc import Mapping
from typing import Any

from ..support import PlanError, gathered, is_started

_SHOWN = 4  # ranks or values in a message
_HINTS = {
    "seed": "Pass the same seed on every rank, without adding the rank.",
    "samples": "The ranks see different data: give each the whole dataset.",
    "sizes": "Some rank has other files, another order or a stale index: make the sizes again.",
    "epoch": "Call set_epoch on every rank.",
    "position": "Load the same state on every rank.",
    "shards": "Give every rank the whole list in one order, as from sorted().",
    "shard_contents": "Give every rank the whole list of shards in one order.",
    "shard_sizes": "Give every rank the same sizes.",
    "the source's seed": "The source shuffles before it splits by rank, so ranks would share some "
    "samples and lose others. Give its shuffle one seed on all ranks, such as shuffle(seed=0).",
    "the checksum of the samples": "With sharded=False every rank must read the same stream. Pass "
    "sharded=True if each has its own part; else seed the source's own shuffle.",
}


def check_agreement(facts: dict[str, Any], rank: int, group: Any) -> None:
    """Raise `PlanError` on every process of `group` if their `facts` differ. It is a collective."""
    if facts["num_replicas"] > 1 and not is_started():
        raise PlanError("check_ranks needs torch.distributed: call init_process_group first.")
    everyone = gathered((rank, facts), group)
    refuse_differences({process: theirs for process, (_, theirs) in enumerate(everyone)})
    if missing := sorted(set(range(facts["num_replicas"])) - {rank for rank, _ in everyone}):
        raise _differing([f"Nobody takes the batches of {_some(missing)}. Pass each its own rank."])


def refuse_differences(facts: Mapping[int, Mapping[str, Any]]) -> None:
    """Raise `PlanError` unless all these processes have the same facts."""
    problems = []
    for name in sorted({name for theirs in facts.values() for name in theirs}):
        holders: dict[str, list[int]] = {}
        for process, theirs in sorted(facts.items()):
            holders.setdefault(str(theirs.get(name)), []).append(process)
        if len(holders) > 1:
            shown = [f"{value} on {_some(where)}" for value, where in holders.items()][:_SHOWN]
            hint = _HINTS.get(name, "Pass the same on every rank.")
            problems.append(f"{name} is {', '.join(shown)}. {hint}")
    if problems:
        raise _differing(problems)


def _differing(problems: list[str]) -> PlanError:
    return PlanError("The ranks' samplers differ:\n" + "\n".join(f"  {p}" for p in problems))


def _some(ranks: list[int]) -> str:
    """Name a few ranks, such as "ranks 0, 1, 2, 3, ..."."""
    shown = [str(rank) for rank in ranks[:_SHOWN]]
    if len(ranks) > _SHOWN:
        shown.append("...")
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(shown)}"
