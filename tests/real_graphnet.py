"""Import GraphNeT from `$GRAPHNET_SOURCE`, with mocks for what only its models need."""

import os
import sys
from unittest import mock

import torch_geometric  # noqa: F401  (it must not see the mocks)

for name in ("torch_scatter", "torch_cluster", "torch_sparse"):
    sys.modules.setdefault(name, mock.MagicMock())
sys.path.insert(0, os.environ["GRAPHNET_SOURCE"])
