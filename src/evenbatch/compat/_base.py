"""Pickles of evenbatch 0.1 and 0.2 name this module."""

from ..integrations._drop_ins import Lenient

__all__ = ["Lenient"]
