"""Weight the terms of NequIP's loss.

That loss is a `MetricsManager`. It adds up metrics, one for each entry or, with `per_type`, one for
each type of atom. Here each such metric is a term. The loader counts the terms' values in all of a
step's batches, and hooks on the metrics turn those counts into weights.

Words used here:
- A step is the batches of one update of the model. A rank may run several, one after another.
- A batch's turn is its index among its rank's batches of the step.
- A filler is a batch of loss weight 0, which a rank runs only to keep up with the others.
- A planned weight is the plan's loss weight for a mean over all of a batch's samples or atoms.
- An entry is one item of the loss in the config, such as the forces' squared error.
"""

import functools
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...serving import BatchInfo, Step
from ...support import PlanError
from .._potentials import planned_weight, step_weights, summed_over_ranks

# The two entries that `with_counts` adds to a batch.
_STEP = "evenbatch_step"  # the counts and planned weights of each term in each batch of its step
_TURN = "evenbatch_turn"  # its index in the step, whether it is a filler, and `accumulated`
_TERMS_ATTRIBUTE = "_evenbatch_terms"  # under which a loss holds its `WeightedTerms`
_UNITS = {"graph": "samples", "node": "atoms", "edge": "edges"}  # by the kind of a field


class _Term(NamedTuple):
    """One metric of the loss.

    Attributes:
        name, entry: the name and the settings of its entry in the `MetricsManager`.
        atom_type: the index of the type that it is over, under `per_type`.
    """

    name: str
    entry: Any
    metric: Any
    atom_type: int | None

    @property
    def unit(self) -> str:
        """What the term is a mean over if no value is left out: "samples", "atoms" or "edges"."""
        return _UNITS.get(getattr(self.entry.field, "type", "graph"), "samples")

    @property
    def is_sum(self) -> bool:
        """Whether the term adds its values up, and so counts each equally without a weight."""
        return getattr(self.metric, "reduction", "mean") == "sum"

    @property
    def type_coefficient(self) -> float:
        """The coefficient that the config gives this term's type of atom, or else 1."""
        coefficients = getattr(self.entry, "per_type_coeffs", None)
        return float(coefficients[self.atom_type]) if coefficients else 1.0

    def count_in(self, batch: Mapping[str, Any], info: BatchInfo) -> float:
        """Return how many of a batch's values the term is over, or a number in proportion to that.

        Where the term takes every value, the planned weight is such a number, and 0 for a filler.
        """
        takes_every_value = not (self.entry.ignore_nan or self.entry.per_type)
        if info.filler or takes_every_value:
            return planned_weight(info, self.unit)
        _, values = self.entry.field(batch, batch)  # (predictions, labels): only the latter count
        if self.atom_type is not None:
            values = values[batch["atom_types"].view(-1) == self.atom_type]
        if self.entry.ignore_nan:
            return float((~values.isnan()).sum())
        return float(values.numel())


class WeightedTerms:
    """Hooks on a module's loss, which scale each term's gradient and keep its logged value."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._terms: list[_Term] = []
        for name, entry in module.loss.entries.items():
            if entry.per_type:
                by_type = enumerate(module.loss[name])
                self._terms += [_Term(name, entry, metric, index) for index, metric in by_type]
            else:
                self._terms.append(_Term(name, entry, module.loss[name], None))
        self.has_weighted = False  # whether the hooks have ever run
        # `_weigh_batch` sets these for the batch whose loss is being computed.
        self._is_filler = False
        self._factors: list[float] = []  # by which each term's gradient is multiplied
        self._has_values: dict[str, bool] = {}  # whether each entry has any value to be a mean of

        module.loss.register_forward_pre_hook(self._weigh_batch)
        for number, term in enumerate(self._terms):
            term.metric.register_forward_pre_hook(self._without_filler)
            term.metric.register_forward_hook(functools.partial(self._weighted, number))

    @classmethod
    def of(cls, module: Any) -> "WeightedTerms":
        """Return the hooks on a Lightning module's loss, which are put there only once."""
        if _TERMS_ATTRIBUTE not in vars(module.loss):
            vars(module.loss)[_TERMS_ATTRIBUTE] = cls(module)
        terms: WeightedTerms = vars(module.loss)[_TERMS_ATTRIBUTE]
        return terms

    def refuse_other_than_means(self) -> None:
        """Raise `PlanError` for a term whose gradient cannot be put together from batches."""
        metrics = importlib.import_module("nequip.train.metrics")
        kinds = metrics.MeanSquaredError, metrics.HuberLoss, metrics.StratifiedHuberForceLoss
        # A metric is known by its `compute`. MeanAbsoluteError has the same as MeanSquaredError.
        means = [kind.compute for kind in kinds]
        for term in self._terms:
            is_trained_on = term.entry.coeff  # an entry without a coefficient is only logged
            if is_trained_on and type(term.metric).compute not in means:
                raise PlanError(
                    f"The loss term {term.name!r} is a {type(term.metric).__name__}, which is not "
                    "known to be a mean over its values. So a step of several batches would not "
                    "have the gradient of one. Use MeanSquaredError, MeanAbsoluteError or a Huber "
                    "loss, or remove keep_batch_size."
                )

    def with_counts(self, step: Step, accumulated: int) -> list[dict[str, Any]]:
        """Return a step's batches, each with the counts and the planned weights of all of them.

        Args:
            accumulated: the number of batches that Lightning divides the loss by.
        """
        counts = [[term.count_in(batch, info) for term in self._terms] for batch, info in step]
        planned = [
            [accumulated * planned_weight(info, term.unit) for term in self._terms]
            for _, info in step
        ]
        table = torch.tensor([counts, planned], dtype=torch.float64)
        return [
            batch | {_STEP: table, _TURN: torch.tensor([turn, info.filler, accumulated])}
            for turn, (batch, info) in enumerate(step)
        ]

    def _weigh_batch(self, _: Any, arguments: tuple[Any, ...]) -> None:
        """Work out the factor for each term's gradient, before the loss of a batch is computed.

        With those, a step's batches on all ranks have the gradient of that step as one batch. This
        is a hook on the loss, and all ranks must run it together.
        """
        target = arguments[1]  # the loss is called with (predictions, target)
        if _STEP not in target:
            raise PlanError(
                f"The loss weights are lost. Let your process_target keep {_STEP!r} and {_TURN!r}."
            )
        turn, self._is_filler, accumulated = target[_TURN].tolist()
        counts, planned = target[_STEP].tolist()
        # Both tables have a row for each turn, and a column for each term.
        on_this_rank = step_weights(counts, planned, target[_STEP].device)
        on_all_ranks = summed_over_ranks(on_this_rank)
        is_in_step = (on_all_ranks.sum(dim=0) > 0).tolist()  # whether each term has any value
        own_weights = on_this_rank[turn].tolist()
        joint_weights = on_all_ranks[turn].tolist()
        # A metric that is synchronised is a mean over the batches that all ranks run in this turn.
        weights = [
            joint_weights[number] if term.metric.dist_sync_on_step else own_weights[number]
            for number, term in enumerate(self._terms)
        ]

        # NequIP divides an entry by the coefficients of the types in this batch. As one batch, the
        # step would be divided by those of the types in the step. `types_share` corrects that.
        in_batch = self._coefficients_by_entry([weight > 0 for weight in weights])
        in_step = self._coefficients_by_entry(is_in_step)
        self._has_values = {name: total > 0 for name, total in in_batch.items()}
        self._factors = []
        for term, weight in zip(self._terms, weights, strict=True):
            # Lightning divides the loss by `accumulated`, and NequIP multiplies it by the ranks.
            # The first is undone here for a sum, and by `with_counts` for a mean.
            factor = accumulated if term.is_sum else weight / self._module.world_size
            types_share = in_batch[term.name] / (in_step[term.name] or 1)
            self._factors.append(0.0 if self._is_filler else factor * types_share)

    def _coefficients_by_entry(self, has_values: list[bool]) -> dict[str, float]:
        """Return each entry's sum of type coefficients, over those terms that have values.

        Args:
            has_values: says so for each term.
        """
        totals = dict.fromkeys(self._module.loss.entries, 0.0)
        for term, is_present in zip(self._terms, has_values, strict=True):
            if is_present:
                totals[term.name] += term.type_coefficient
        return totals

    def _without_filler(self, _: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give a metric none of a filler's values, so that other ranks' means leave it out."""
        if self._is_filler and isinstance(arguments[0], torch.Tensor):
            return tuple(values[:0] for values in arguments)
        return arguments

    def _weighted(self, number: int, _: Any, arguments: tuple[Any, ...], value: Any) -> Any:
        """Return a metric's value, with its gradient multiplied by its factor.

        This is a hook on the metric of `self._terms[number]`.
        """
        self.has_weighted = True
        if not self._has_values[self._terms[number].name]:
            value = torch.zeros_like(value)  # in place of a mean of nothing
        weighted = value * self._factors[number]
        predictions = arguments[0]
        if isinstance(predictions, torch.Tensor):
            # Other ranks wait for this one's gradients, even if it has no value to learn from.
            weighted = weighted + 0 * predictions.sum()
        # This has the plain value, which NequIP logs, and the weighted gradient.
        return value.detach() + (weighted - weighted.detach())


def widen_sums(module: Any) -> None:
    """Make the sums in a module's metrics floats from the start.

    NequIP 0.19 begins each as an integer 0. Where a rank has no value to add, it stays one, and the
    other ranks read its bytes as a float.
    """
    kind = importlib.import_module("nequip.data.stats")._MeanX
    for metric in module.modules():
        if isinstance(metric, kind) and not metric._defaults["sum"].is_floating_point():
            metric._defaults["sum"] = metric._defaults["sum"].double()
            metric.sum = metric.sum.double()
