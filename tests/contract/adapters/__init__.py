"""One module for each trainer. It imports evenbatch only where a job is ours, and has:

PRELOAD: slow imports, which are done once for all rows.
RESUMES: "step" if a restart goes on in mid-epoch, or "epoch".
SAMPLES: the size of the training set, whose samples have the ids from 0.
is_model(module): whether a call of this module is a forward pass of the real model.
read(arguments, options): the ids in such a call, and its sizes by name.
caps(job): the caps, by the same names.
run(job): trains and evaluates, and returns the figures by name.
"""
