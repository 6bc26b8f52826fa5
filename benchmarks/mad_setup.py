"""The set-up that the benchmarks of potentials share."""

import argparse
import os
import sys
import warnings

import ase.io
import torch
from common import keep_freed_memory, parser_for, print_machine

CAP = 256  # atoms in a batch
STOCK_COUNT = 8  # structures in a batch of the trainer's own loader


def parser_for_potential(doc: str | None) -> argparse.ArgumentParser:
    parser = parser_for(doc)
    parser.add_argument("--ranks", type=int, nargs="*", default=[8, 64], help="that are simulated")
    parser.add_argument("--device", default="cpu")
    return parser


def set_up(flags: argparse.Namespace) -> list[ase.Atoms]:
    """Prepare this process for timing on one core, and return the mad structures.

    Without them, the program ends.
    """
    if not flags.data or not (path := flags.data / "files" / "mad_val_1000.extxyz").exists():
        print("(skipping: no files/mad_val_1000.extxyz under --data)")
        sys.exit()
    warnings.simplefilter("ignore")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keep_freed_memory()
    print_machine()
    return ase.io.read(path, ":")
