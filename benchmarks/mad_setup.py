"""The set-up that the benchmarks of potentials share."""

import argparse
import os
import sys
import warnings

import ase.io
import torch
from common import keep_freed_memory, parser_for, print_machine

SMALL_CAP = 256  # atoms in a batch. It suits a CPU, but leaves a GPU idle.


def stock_count(cap: int) -> int:
    """The structures in a batch of the trainer's own loader, which on average nearly fill a cap."""
    return cap // 32


def parser_for_potential(doc: str | None) -> argparse.ArgumentParser:
    parser = parser_for(doc)
    parser.add_argument("--ranks", type=int, nargs="*", default=[8, 64], help="that are simulated")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cap", type=int, default=SMALL_CAP, help="atoms in a batch")
    parser.add_argument("--repeats", type=int, default=1, help="timings of each batch")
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
