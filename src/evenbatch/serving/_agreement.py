"""Compare what the ranks are about to do, and say what differs.

`check_agreement` waits for all ranks, so it serves only where all are known to call it. Elsewhere,
`_noticeboard` compares them without waiting. A rank's *facts* are all that must be the same on
every rank, by name: the options, a digest of the sizes, the epoch and the position.
"""

from collections.abc import Mapping
from typing import Any

from ..planning import derive
from ..support import PlanError, gathered, is_started, some_ranks

_SHOWN = 4  # values in a message
_HINTS = {
    "seed": "Pass the same seed on every rank, without adding the rank.",
    "samples": "The ranks see different data: give each the whole dataset. If each is to read data "
    "of its own, pass num_replicas=1.",
    "sizes": "Some rank has other files, another order or a stale index: make the sizes again.",
    "num_replicas": "A rank that is to read all of its data alone needs num_replicas=1.",
    "epoch": "Call set_epoch on every rank.",
    "position": "Load the same state on every rank. Ranks that do not train together may each have "
    "their own, under remainder='uneven'.",
    "shards": "Give every rank the whole list in one order, as from sorted().",
    "shard_contents": "Give every rank the whole list of shards in one order.",
    "shard_sizes": "Give every rank the same sizes.",
    "the source's seed": "The source shuffles before it splits by rank, so ranks would share some "
    "samples and lose others. Give its shuffle one seed on all ranks, such as shuffle(seed=0).",
    "the checksum of the samples": "With sharded=False every rank must read the same stream. Pass "
    "sharded=True if each has its own part; else seed the source's own shuffle.",
}


def check_agreement(facts: dict[str, Any], rank: int, group: Any) -> None:
    """Raise `PlanError` on every process of `group` if their `facts` differ. It is a collective.

    It also raises if some data-parallel rank is taken by no process. `rank` is this process's.
    """
    if facts["num_replicas"] > 1 and not is_started():
        raise PlanError("check_ranks needs torch.distributed: call init_process_group first.")
    # Digests keep the exchange small in a large job. The facts follow only if they differ.
    everyone = gathered((rank, derive(repr(sorted(facts.items())))), group)
    if len({digest for _, digest in everyone}) > 1:
        refuse_differences(dict(enumerate(gathered(facts, group))))
    if missing := sorted(set(range(facts["num_replicas"])) - {rank for rank, _ in everyone}):
        raise _differing(
            [f"Nobody takes the batches of {some_ranks(missing)}. Pass each its own rank."]
        )


def refuse_differences(facts: Mapping[int, Mapping[str, Any]]) -> None:
    """Raise `PlanError` unless all these processes have the same facts.

    `facts` has those of each process, by its rank. The message names each fact that differs.
    """
    problems = []
    for name in sorted({name for theirs in facts.values() for name in theirs}):
        holders: dict[str, list[int]] = {}  # for each value of this fact, who has it
        for process, theirs in sorted(facts.items()):
            holders.setdefault(str(theirs.get(name)), []).append(process)
        if len(holders) > 1:
            shown = [f"{value} on {some_ranks(where)}" for value, where in holders.items()][:_SHOWN]
            hint = _HINTS.get(name, "Pass the same on every rank.")
            problems.append(f"{name} is {', '.join(shown)}. {hint}")
    if problems:
        raise _differing(problems)


def _differing(problems: list[str]) -> PlanError:
    return PlanError("The ranks' samplers differ:\n" + "\n".join(f"  {p}" for p in problems))
