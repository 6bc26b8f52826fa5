"""One suite holds every trainer to the seven promises of docs/guarantees.md.

`rows` lists the settings that are tried. For each row, `runs` starts real processes in which an
adapter trains, and `recorder` notes every forward pass of the real model. `promises` judges those
notes, and compares the weights and figures with the stock trainer's on the same steps.
`test_memory` checks the promise of memory.
"""
