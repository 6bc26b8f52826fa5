"""Real forward and backward passes, timed: on the CPU, and on a GPU if there is one."""

import sys
from pathlib import Path

import torch
from common import parser_for, print_machine, sizes_named

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import calibrated
import learning
import transformer
from graph_network import as_graphs, load_structures


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", choices=["transformer", "learning", "calibration"])
    parser.add_argument("--epochs", type=int, default=50, help="of each learning run")
    parser.add_argument("--ranks", type=int, default=1, help="that each learning run plans for")
    arguments = parser.parse_args()
    print_machine()
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    if arguments.only in (None, "transformer"):
        lengths = sizes_named("km3net_orca", arguments.data)
        for device in devices if lengths is not None else ():
            transformer.compare(lengths, torch.device(device))
    if arguments.only == "transformer":
        return
    path = arguments.data and arguments.data / "files" / "mad_val_1000.extxyz"
    if not (path and path.exists()):
        print("(no files/mad_val_1000.extxyz under --data: using ASE's molecules with toy labels)")
        path = None
    graphs = as_graphs(load_structures(path))
    if arguments.only in (None, "calibration"):
        for device in devices:
            calibrated.compare(graphs, sizes_named("km3net_orca", arguments.data), device)
    if arguments.only in (None, "learning"):
        learning.compare(graphs, arguments.ranks, arguments.epochs, devices[-1])


if __name__ == "__main__":
    main()
