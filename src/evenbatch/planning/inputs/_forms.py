"""The ways in which a batch's time or memory can follow from its samples' sizes.

Calibration and the watch fit a formula in each form, and keep the one that fits.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._learnt_cost import terms_of
from ._options import Options


class Form(NamedTuple):
    """How the values of a batch's samples add up. The fields are the options of that name."""

    padded: bool = False
    padded_per: str | None = None

    @classmethod
    def of(cls, options: Options | None) -> "Form":
        """Return the form of a plan with these options. Without any, sizes are added up."""
        return cls(options.padded, options.padded_per) if options else cls()

    @classmethod
    def all_for(cls, names: tuple[str, ...]) -> list["Form"]:
        """Return the forms that these sizes can have, the plainest first."""
        by_entry = [cls(True, name) for name in names] if len(names) > 1 else []
        return [cls(), cls(True), *by_entry]

    def total(self, values: Any, sizes: Mapping[str, Any]) -> Any:
        """Return a batch's total of `values`, whose last axis has one for each of its samples."""
        values = np.asarray(values)
        if not self.padded:
            return values.sum(axis=-1)
        entries = np.sum(sizes[self.padded_per]) if self.padded_per else values.shape[-1]
        return values.max(axis=-1, initial=0) * entries

    def size_totals(self, sizes: Mapping[str, Any]) -> dict[str, int]:
        """Return what a cap counts of each of a batch's sizes."""
        return {
            name: int(np.sum(own) if name == self.padded_per else self.total(own, sizes))
            for name, own in sizes.items()
        }

    def term_totals(self, sizes: Mapping[str, Any]) -> NDArray[np.float64]:
        """Return a batch's total of each of `terms_of`.

        Under `padded_per` the terms are those of one entry, so that size has none of its own.
        """
        unused = (self.padded_per, f"{self.padded_per}^2") if self.padded_per else ()
        terms = [
            0 * values if name in unused else values for name, values in terms_of(sizes).items()
        ]
        totals: NDArray[np.float64] = self.total(terms, sizes)
        return totals

    def options(self) -> dict[str, Any]:
        """Return the arguments of a plan that counts in this form."""
        if self.padded_per:
            return {"padded_per": self.padded_per}
        return {"padded": True} if self.padded else {}

    def __str__(self) -> str:
        if self.padded_per:
            return f"for each of the {self.padded_per}, padded to the largest"
        return "with samples padded to the largest" if self.padded else "added up"
