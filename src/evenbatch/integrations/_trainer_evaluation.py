"""Which of the Hugging Face Trainer's evaluations get planned batches, and with what loader."""

import functools
import logging
import warnings
from collections.abc import Mapping
from typing import Any, Literal, cast

from torch.utils.data import DataLoader

from ..loader import WeightedLoader
from ..serving import spot_check as _spot_check
from ..sizes import is_stream
from ..support import PlanError, replaced
from . import _reduction, _trainer_batching
from ._evaluation import Evaluation
from ._packed_rows import PackedCollator, unpadded
from ._trainer_batching import LOADER_OPTIONS, MEASURING, SamplingTrainer

_log = logging.getLogger("evenbatch")


class EvaluatingTrainer(SamplingTrainer):
    """A loader that a subclass made itself is left as it is."""

    _eval_batching: Mapping[str, Any] | Literal[False] | None = None
    _evaluated: tuple[Any, Any] = None, None  # the Trainer's last loader, and its whole dataset
    _evaluation: Evaluation | None = None  # under way
    _evaluation_unit: str | None = None
    _is_aside = False  # the training loss is being tried, or is that of a filler

    def _batch_counts(self) -> bool:
        """Whether the loss is being asked for a real batch, and for no filler or trial."""
        if self._evaluation is not None:
            return bool(self._evaluation.in_hand and not self._evaluation.in_hand.filler)
        return not self._is_aside

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader, known = super().get_eval_dataloader(eval_dataset), cast(Any, self.eval_dataset)
        dataset = known[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        self._evaluated = loader, known if dataset is None else dataset
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        self._evaluated = super().get_test_dataloader(test_dataset), test_dataset
        return self._evaluated[0]

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        loop = functools.partial(
            super().evaluation_loop,
            description=description,
            prediction_loss_only=prediction_loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
        )
        only_loss = (
            self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        )
        (usual, dataset), self._evaluated = self._evaluated, (None, None)
        if usual is not dataloader or self._eval_batching is False:
            return loop(dataloader)
        try:
            loader = self._evaluation_loader(usual, dataset, only_loss)
        except PlanError as error:
            if self._eval_batching is not None:
                raise
            _log.info(f"evenbatch: {description.lower()} keeps the Trainer's batches. {error}")
            return loop(dataloader)
        evaluation = Evaluation(self, loader, self._evaluation_unit)
        with replaced(self, _evaluation=evaluation):
            output = evaluation.run(loop, metric_key_prefix)
        self._evaluation_unit = evaluation.unit
        return output

    def _evaluation_loader(self, usual: Any, dataset: Any, only_loss: bool) -> WeightedLoader:
        own = self._eval_batching or {}
        if self.args.batch_eval_metrics or not self.args.eval_do_concat_batches:
            raise PlanError("Metrics by batch cannot be in the dataset's order. Turn them off.")
        if is_stream(dataset) or not len(dataset):
            raise PlanError("The dataset is a stream, or empty.")
        if "sizes" in self._batching and not own.keys() & MEASURING:
            raise PlanError(
                "batching's sizes are the training set's. Give eval_batching a measure."
            )
        kept = {name: getattr(usual, name) for name in LOADER_OPTIONS}
        kept["persistent_workers"] = False
        if isinstance(self.data_collator, PackedCollator):
            kept["collate_fn"] = unpadded(self.data_collator)
        # Where a row is not a sample, outputs can be told apart only in batches of one.
        use = functools.partial(_reduction.makes_rows, kept["collate_fn"])
        singly = not only_loss and not _spot_check.loaded(usual, [0, 0], use)
        options = _trainer_batching.for_evaluation(self._own_batching(), own, self.args, singly)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*filler")  # they count for nothing here
            sampler = self._sampler_for(dataset, options, "eval_batching")
        loader = DataLoader(usual.dataset, batch_sampler=sampler, **kept)
        return WeightedLoader(loader, spot_check=False)
