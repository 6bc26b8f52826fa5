"""What only a GPU can show. `scripts/test-gpu` runs these."""

import json

import launch
import pytest
import tiny_models
import torch
import transformer
from oracle import all_batches, heavy_tailed
from torch.utils.data import DataLoader

from evenbatch import DistributedBatchSampler, Predictions, Watch, WeightedLoader, calibrate
from evenbatch.integrations.transformers import PackedCollator, check_packing

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

LIMIT = 2 << 30


@pytest.fixture
def events():
    torch.manual_seed(0)
    sizes = heavy_tailed(6000, top=2000) * 4
    dataset = [torch.randn(n, transformer.FEATURES) for n in sizes]
    model = transformer.Transformer().cuda()
    optimiser = torch.optim.Adam(model.parameters())

    def step(batch):
        optimiser.zero_grad()
        model(*(part.cuda() for part in batch)).square().mean().backward()
        optimiser.step()

    yield step, dataset, {"state": [model, optimiser], "sizes": sizes, "padded": True}
    torch.cuda.set_per_process_memory_fraction(1.0)


def peaks_of_an_epoch(step, dataset, found, sizes):
    plan = DistributedBatchSampler(sizes, calibration=found).plan
    for batch in all_batches(plan):
        torch.cuda.reset_peak_memory_stats()
        step(transformer.pad([dataset[i] for i in batch]))
        yield torch.cuda.max_memory_allocated()


def test_no_batch_passes_the_limit_and_the_heaviest_comes_close(events):
    step, dataset, options = events
    before = [parameter.clone() for parameter in options["state"][0].parameters()]
    found = calibrate(step, dataset, transformer.pad, LIMIT // 8, **options)
    assert found.device.startswith("cuda") and not found.out_of_memory
    assert all(map(torch.equal, before, options["state"][0].parameters()))
    assert 0.8 < max(peaks_of_an_epoch(step, dataset, found, options["sizes"])) / (LIMIT // 8) <= 1


def test_calibration_survives_a_real_out_of_memory_error(events):
    """The allocator may use only an eighth of the limit that `calibrate` is told of."""
    step, dataset, options = events
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(LIMIT / 8 / torch.cuda.mem_get_info()[1])
    found = calibrate(step, dataset, transformer.pad, LIMIT, **options)
    assert found.out_of_memory
    assert max(peaks_of_an_epoch(step, dataset, found, options["sizes"])) > LIMIT / 8 / 3


def test_pinned_batches_come_with_their_weights_and_predictions_come_back():
    sizes = heavy_tailed(200)
    dataset = [torch.full((n,), float(index)) for index, n in enumerate(sizes)]
    sampler = DistributedBatchSampler(sizes, max_total=600)
    options = {"collate_fn": torch.cat, "num_workers": 2, "pin_memory": True}
    predictions = Predictions()
    for batch, info in WeightedLoader(DataLoader(dataset, batch_sampler=sampler, **options)):
        assert batch.is_pinned()
        predictions.add(info, batch.cuda(non_blocking=True))
    assert all(map(torch.equal, predictions.gather(), dataset))


def test_collectives_over_nccl(tmp_path):
    launch.torchrun("tests/ranks/nccl.py", tmp_path)
    records = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert len(records) == 2 and records[0] == records[1]
    assert records[0]["predictions"] == list(range(61))
    assert records[0]["gradient"] == pytest.approx(records[0]["gradient of one process"])


@pytest.mark.parametrize("attention", ["sdpa", "eager", "flex_attention"])
@torch.no_grad()
def test_packed_rows_keep_their_samples_apart(attention):
    lengths, model = [90, 40, 120, 2, 70], tiny_models.causal("llama", attention).cuda()
    some = tiny_models.samples(lengths)
    packed = tiny_models.logits_by_sample(model, PackedCollator(128, rows=4)(some), lengths)
    alone = tiny_models.logits_alone(tiny_models.causal("llama", "eager").cuda(), some)
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)
    check_packing(model.bfloat16(), PackedCollator())


@pytest.mark.parametrize("collator", [PackedCollator(), PackedCollator(128, rows=4, max_samples=9)])
def test_the_offsets_suit_a_variable_length_kernel(collator):
    from torch.nn.attention.varlen import varlen_attn

    batch = collator(tiny_models.samples([90, 40, 120, 2, 70]))
    own = batch["seq_idx"].flatten().cuda()
    q, k, v = torch.randn(3, len(own), 2, 64, device="cuda", dtype=torch.float16)
    offsets = [batch[f"cu_seq_lens_{side}"].cuda() for side in "qk"]
    found = varlen_attn(q, k, v, *offsets, batch["max_length_q"], batch["max_length_k"])
    heads = (part.transpose(0, 1) for part in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, own[:, None] == own)
    torch.testing.assert_close(found, expected.transpose(0, 1), atol=1e-2, rtol=0)


def test_a_watch_times_the_device_and_never_waits_for_it():
    model = torch.nn.Linear(2048, 2048).cuda()
    batches = [torch.tensor([2000 + 997 * (n * 7 % 20)]) for n in range(60)]
    watch = Watch(model, [(int(b), b.cuda()) for b in batches], sizes=lambda batch: batch[1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rows, _ in watch:
            model(torch.ones(rows, 2048, device="cuda")).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    small, large = watch.report().cost([2000, 20_000])
    assert large > 5 * small
