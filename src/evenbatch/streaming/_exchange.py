"""The exchanges of ranks that read their own data, and must agree on each step.

In an exchange every rank gives a value, and gets all ranks' values. `Progress` makes an `Exchange`
for each pass, and `_steps_together` or `_counted_steps` uses it a few times in each window.

Words used here:

- A *pass* is one iteration over the stream.
- A *window* is several steps that are arranged at once.
- A *look* is a pass that was left in its first window, as by `next(iter(loader))`.
- *Facts* are the settings that must be the same on all ranks.
- A rank's *part* is the samples that it alone reads.
"""

import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from ..serving import refuse_differences
from ..support import MissingRanksError, PlanError, gathered, is_started, world_size
from ._recipe import Recipe

_T = TypeVar("_T")
_SAME_ORDER = (
    "Make every pass on all ranks and in one order, also one that only looks at a few batches. For "
    "a look on one rank, make another Stream with num_replicas=1. Streams that are read in "
    "different threads each need a process_group of their own."
)

Gather = Callable[[Any], list[Any]]
"""Takes this process's value, and returns that of each process."""


class RecordedExchanges(NamedTuple):
    """The exchanges of a pass that was left in its first window, as by `next(iter(loader))`.

    If one rank alone has looked, the others have answered it from their real pass. So its own real
    pass takes the same answers, and asks nobody.

    Attributes:
        witness: that pass's facts and fingerprint. Only a pass with equal ones takes the answers.
        answers: for each exchange, each rank's value.
        name: as in `Exchange`.
    """

    witness: Any
    answers: list[list[Any]]
    name: str = ""


class _Failure(NamedTuple):
    """What the other ranks are told of one rank's error."""

    is_plan_error: bool
    text: str


class _Message(NamedTuple):
    """What one process sends in an exchange."""

    rank: int
    name: str  # of the pass
    number: int  # of this exchange in its pass
    facts: Mapping[str, Any] | None  # only in a pass's first exchange
    error: _Failure | None
    value: Any


class _PlanErrorElsewhere(PlanError, RuntimeError):
    """Another rank's `PlanError`. Whatever else fails there is a `RuntimeError` here."""


class Exchange:
    """The exchanges of one pass.

    Args:
        facts: the settings that must be the same on all ranks. The first exchange compares them.
        earlier: the exchanges of the pass before, if that was left in its first window.

    Attributes:
        look: the exchanges so far, while the pass is in its first window.
        name: of the pass. The first rank draws it, and the others take it in the first exchange.
    """

    def __init__(
        self,
        recipe: Recipe,
        gather: Gather,
        facts: Mapping[str, Any],
        earlier: RecordedExchanges | None,
    ) -> None:
        self._recipe = recipe
        self._gather = gather
        self._facts = facts
        self._earlier = earlier
        self._count = 0  # of the exchanges so far
        self.name = secrets.token_hex(8)
        self._known: list[list[Any]] = []  # answers from the earlier look
        self.look: RecordedExchanges | None = None

    def open_window(self, value: _T, fingerprint: Any, error: Exception | None) -> list[_T]:
        """Make a window's first exchange, and return each rank's value.

        A pass's first window is recorded in `look`, in case the pass is left there. If the pass
        before was such a look and began as this one does, its answers are used again.

        Args:
            fingerprint: any summary of this rank's samples in the window. It is not sent. If it
                differs from that of the look, the other ranks are asked anew.
            error: a failure in reading, to be raised on all ranks.
        """
        if self._count:  # the pass is beyond its first window, so it is no look
            self.look = None
        else:
            beginning = self._facts, fingerprint
            self.look = RecordedExchanges(beginning, answers=[])
            if self._earlier and beginning == self._earlier.witness and not error:
                # The other ranks have answered already, and will not do so again.
                self._known, self.name = self._earlier.answers, self._earlier.name
        return self.gather(value, error)

    def gather(self, value: _T, error: Exception | None = None) -> list[_T]:
        """Return each rank's value. An `error` on one rank is raised on all.

        While recorded answers of an earlier look are left, it returns the next, and sends nothing.
        """
        is_known = self._count < len(self._known)
        answers = self._known[self._count] if is_known else self._asked(value, error)
        self._count += 1
        if self.look:
            self.look = self.look._replace(answers=[*self.look.answers, answers], name=self.name)
        return answers

    def _asked(self, value: Any, error: Exception | None) -> list[Any]:
        """Send a value or an error to all ranks, and return their values once those are checked."""
        # A rank that has failed sends too, so that the others hear of it and do not wait.
        failure = None
        if error:
            failure = _Failure(isinstance(error, PlanError), f"{type(error).__name__}: {error}")
        facts = None if self._count else self._facts  # only a pass's first exchange has them
        sent = _Message(self._recipe.rank, self.name, self._count, facts, failure, value)
        messages: list[_Message] = self._gather(sent)
        # Stop on any rank's failure. Otherwise all go on under the first rank's name for the pass.
        if error:
            raise error
        _check_messages(messages)
        self.name = messages[0].name
        # Under model parallelism several processes have one rank. They give the same value.
        by_rank = {message.rank: message.value for message in messages}
        if sorted(by_rank) != [*range(self._recipe.ranks)]:
            raise PlanError(
                f"The processes have the ranks {[m.rank for m in messages]}, which are not all of "
                f"num_replicas={self._recipe.ranks}. Pass each its own rank, or none."
            )
        return [by_rank[rank] for rank in sorted(by_rank)]


def _check_messages(messages: list[_Message]) -> None:
    """Raise if a rank has failed, or the ranks are not in the same pass.

    In a pass's first exchange, it also raises if their facts differ.
    """
    for message in messages:
        if message.error:
            kind = _PlanErrorElsewhere if message.error.is_plan_error else RuntimeError
            raise kind(f"The stream failed on rank {message.rank}: {message.error.text}")
    # Until the first exchange is over, each rank has its own name for the pass.
    passes = {(message.name, message.number) if message.number else None for message in messages}
    if len(passes) > 1:
        raise PlanError(
            "Some ranks have begun the stream again while others go on with it, or they are in "
            f"different streams. {_SAME_ORDER}"
        )
    # Compare the facts. Later exchanges carry none, so there they agree.
    try:
        refuse_differences({n: message.facts or {} for n, message in enumerate(messages)})
    except PlanError as error:
        advice = f"Or else the ranks have begun different passes. {_SAME_ORDER}"
        raise PlanError(f"{error}\n{advice}") from None


def refuse_equal_parts(openings: list[int | None]) -> None:
    """Raise `PlanError` if two ranks have the same digest of their first sizes.

    A rank gives None if it has no samples, or if its sizes vary too little to tell.
    """
    known = [opening for opening in openings if opening is not None]
    if len(set(known)) < len(known):
        raise PlanError(
            "Two ranks' parts begin with the very same sizes, so they would train on the same "
            "samples. Split the source by rank, or pass sharded=False. If the samples do differ, "
            "as in a parallel corpus, shuffle each part with a seed of its own."
        )


def gather_among(recipe: Recipe, group: Any) -> Gather:
    """Return the way to reach the processes of `group`, by default all of the job's."""
    if not is_started() or world_size(group) < recipe.ranks:
        raise PlanError(
            f"With shards or sharded=True, the {recipe.ranks} ranks must agree on their steps, and "
            "there is no process group of them. Call torch.distributed.init_process_group first, "
            "or pass remainder='uneven' if their steps need not be equal."
        )
    # A stream may be read in a thread, or by one rank ahead of the others, so it has its own topic.
    topic = f"streams of group {getattr(group, 'group_name', '')}"

    def gather(value: Any) -> list[Any]:
        try:
            return gathered(value, group, topic, recipe.timeout)
        except MissingRanksError as error:
            raise MissingRanksError(
                f"{error} {_SAME_ORDER} If only some ranks share it, pass their process_group. "
                "With remainder='uneven', ranks never wait for each other."
            ) from None

    return gather
