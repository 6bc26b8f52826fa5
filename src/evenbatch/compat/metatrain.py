"""`evenbatch.integrations.metatrain`, under its first name."""

from ..integrations.metatrain import MaxAtomBatchSampler, MaxAtomDistributedBatchSampler, install
from ..integrations.metatrain.__main__ import main

__all__ = ["MaxAtomBatchSampler", "MaxAtomDistributedBatchSampler", "install"]

if __name__ == "__main__":
    main()
