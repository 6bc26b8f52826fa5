"""`predict` beside each field's own inference, on one core. Run each in its peer's environment.

mace: a real MACE on mad, beside mace_eval_configs.
text: all-MiniLM-L6-v2 on texts of long-tailed length, beside SentenceTransformer.encode.
memory: the memory that `predict` and `Predictions` take themselves. It needs no peer.
"""

import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from common import memory, parser_for, print_machine, print_table, reset_peak_memory, sizes_named
from torch.utils._pytree import tree_leaves

import evenbatch

MB = 10**6
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MEDIAN_WORDS, SPREAD = 20, 0.9  # of a log-normal distribution
AGREEMENT = 1e-5


class Trial(NamedTuple):
    seconds: float
    peak: int
    outputs: Any


class Method(NamedTuple):
    name: str
    setting: str
    first: int  # the value of the setting from which the search doubles
    run: Callable[[int], Callable[[], Any]]  # does the work, and returns what fetches its outputs


def tried(work: Callable[[], Callable[[], Any]]) -> Trial:
    """Time `work` in a fork of this process, and read how far its memory grows."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def in_fork() -> None:
        before, start = reset_peak_memory(), time.process_time()
        fetch = work()
        sender.send(Trial(time.process_time() - start, memory("VmHWM") - before, fetch()))

    (process := context.Process(target=in_fork)).start()
    sender.close()
    trial = receiver.recv()
    process.join()
    return trial


def best_setting(method: Method, limit: int, samples: int) -> int:
    """Double the setting until memory passes the limit, or two in a row are not the best."""
    trials: dict[int, Trial] = {}
    best = method.first
    for value in (method.first << step for step in itertools.count()):
        trials[value] = trial = tried(lambda value=value: method.run(value))
        if trial.peak <= limit and trial.seconds < trials[best].seconds:
            best = value
        if trial.peak > limit or value >= 4 * best:
            break
    rows = [(value, round(samples / t.seconds, 1), t.peak // MB) for value, t in trials.items()]
    print_table(method.name, [method.setting, "samples a second", "peak MB"], rows)
    return best


def compare(methods: list[Method], samples: int, flags: Any) -> None:
    """Find each method's best setting, and then time those anew, in turn."""
    best = [best_setting(method, flags.memory_limit * MB, samples) for method in methods]
    rounds = [
        [
            tried(lambda m=m, value=value: m.run(value))
            for m, value in zip(methods, best, strict=True)
        ]
        for _ in range(flags.repeats)
    ]
    rows, expected = [], rounds[0][0].outputs
    for method, value, trials in zip(methods, best, zip(*rounds, strict=True), strict=True):
        rates = sorted(samples / trial.seconds for trial in trials)
        spread = f"{np.median(rates):.1f} ({rates[0]:.1f} to {rates[-1]:.1f})"
        difference = np.abs(trials[0].outputs - expected).max()
        setting, peak = f"{method.setting} {value}", max(trial.peak for trial in trials) // MB
        verdict = f"{difference:.1e}" + ("" if difference <= AGREEMENT else ", too large")
        rows.append((method.name, setting, spread, peak, verdict))
    header = ["", "best setting", "samples a second", "peak MB", "largest difference"]
    print_table(f"Within {flags.memory_limit:,} MB", header, rows)


def mace(flags: Any) -> None:
    import ase.io
    import potentials
    from mace.cli import eval_configs

    from evenbatch.integrations.mace import main

    configs = flags.data / "files" / "mad_val_1000.extxyz"
    structures = ase.io.read(configs, ":")
    torch.set_default_dtype(torch.float64)  # as both commands do by default
    with tempfile.TemporaryDirectory() as folder:
        torch.save(potentials.mace(structures, "cpu").model, f"{folder}/model")
        files = ["--configs", str(configs), "--model", f"{folder}/model"]
        files += ["--output", f"{folder}/labelled.xyz"]

        def written() -> np.ndarray:
            labelled = ase.io.read(files[-1], ":")
            labels = [(s.info["MACE_energy"], *s.arrays["MACE_forces"].flat) for s in labelled]
            return np.concatenate(labels)

        def stock(count: int) -> Callable[[], Any]:
            sys.argv[1:] = [*files, "--batch_size", str(count)]
            eval_configs.main()
            return written

        def ours(edges: int) -> Callable[[], Any]:
            main(["eval", *files, "--max-edges", str(edges)])
            return written

        peer = Method("mace_eval_configs", "--batch_size", 1, stock)
        compare([peer, Method("evenbatch", "--max-edges", 4000, ours)], len(structures), flags)


def long_tailed_texts(tokenizer: Any, count: int) -> list[str]:
    """Return texts of random words, which the model cuts off at its longest length."""
    random = np.random.default_rng(0)
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    lengths = np.ceil(random.lognormal(np.log(MEDIAN_WORDS), SPREAD, count)).astype(int)
    return [" ".join(words[n] for n in random.integers(len(words), size=k)) for k in lengths]


def text(flags: Any) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(TEXT_MODEL, device="cpu").eval()
    texts = long_tailed_texts(model.tokenizer, flags.texts)
    model.encode(texts[:8])  # which reads the weights in, before any fork

    def stock(count: int) -> Callable[[], Any]:
        embeddings = model.encode(texts, batch_size=count)
        return lambda: embeddings

    @torch.inference_mode()
    def embed(batch: list[list[int]]) -> Any:
        inputs = model.tokenizer.pad({"input_ids": batch}, return_tensors="pt")
        return model(dict(inputs))["sentence_embedding"]

    def ours(tokens: int) -> Callable[[], Any]:
        ids = (model.tokenizer(text, truncation=True)["input_ids"] for text in texts)
        outputs = list(evenbatch.predict(embed, ids, measure=len, max_total=tokens, padded=True))
        return lambda: torch.stack(outputs).numpy()

    peer = Method("SentenceTransformer.encode", "batch_size", 4, stock)
    compare([peer, Method("evenbatch", "max_total", 256, ours)], len(texts), flags)


def own_memory(_: Any) -> None:
    sizes = sizes_named("mptrj", None)[:200_000].tolist()

    def predicted(count: int) -> Callable[[], Any]:
        samples = ((size, bytes(1000)) for size in itertools.islice(itertools.cycle(sizes), count))
        outputs = evenbatch.predict(copies, samples, measure=lambda s: s[0], max_total=512)
        yielded = sum(1 for _ in outputs)
        return lambda: yielded

    def copies(batch: Iterable[Any]) -> list[bytearray]:
        return [bytearray(payload) for _, payload in batch]

    predicted(10_000)  # which loads the compiled code
    trials = [tried(lambda count=count: predicted(count)) for count in (100_000, 10_000_000)]
    rows = [(t.outputs, t.peak / MB, t.seconds / t.outputs * 1e6) for t in trials]
    print_table("predict, 1 kB a sample and an output", ["samples", "peak MB", "µs a sample"], rows)

    def forces(atoms: list[int]) -> Any:
        return torch.ones(sum(atoms), 3, dtype=torch.float64)

    def with_energies(atoms: list[int]) -> Any:
        return {"energy": torch.ones(len(atoms), dtype=torch.float64), "forces": forces(atoms)}

    def gathered(model: Callable[[list[int]], Any]) -> Callable[[], Any]:
        predictions = evenbatch.Predictions()
        stream = evenbatch.Stream(sizes, measure=int, max_total=512)
        for batch, info in evenbatch.WeightedLoader(stream):
            predictions.add(info, model(batch))
        outputs = predictions.gather()
        return lambda: sum(tensor.nbytes for tensor in tree_leaves(outputs))

    rows = []
    for name, model in {"forces": forces, "energies and forces": with_energies}.items():
        trial = tried(lambda model=model: gathered(model))
        rows.append((name, trial.outputs // MB, trial.peak // MB))
    print_table(f"Predictions, {len(sizes):,} structures", ["", "outputs MB", "peak MB"], rows)


def main() -> None:
    tasks = {"mace": mace, "text": text, "memory": own_memory}
    parser = parser_for(__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--memory-limit", type=int, default=1000, help="in MB, for both methods")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--texts", type=int, default=2000)
    flags = parser.parse_args()
    if flags.task == "mace" and not flags.data:
        parser.error("mace needs --data")
    torch.set_num_threads(1)
    print_machine()
    tasks[flags.task](flags)


if __name__ == "__main__":
    main()
