"""Under flash attention's dispatch, each causal family keeps packed samples apart or is refused.

The oracle is the same model in float32, run on one sample at a time. A leak is a matter of the
code's path, so a family that leaks in float32 must be refused in bfloat16 too.
"""

import contextlib
import copy

import flash_kernels
import pytest
import torch
import transformers
from contract.adapters import families
from tiny_models import logits_alone, logits_by_sample, samples
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from evenbatch import PlanError
from evenbatch.integrations.transformers import PackedCollator, check_packing

LENGTHS = [9, 4, 12, 2, 7]
COLLATORS = {1: PackedCollator(), 2: PackedCollator(24, rows=2)}
MOST_PARAMETERS = 3_000_000
# For these the answer is known: the rows with which each is accepted.
KNOWN = {"llama": [1, 2], "qwen3_moe": [1, 2], "bloom": [], "jamba": []}
KNOWN |= {"falcon": [1], "stablelm": [1], "nemotron": [1], "blenderbot-small": []}


def marks_of(family):
    return [] if family in KNOWN else [pytest.mark.slow]


@pytest.fixture(autouse=True)
def _kernels():
    with flash_kernels.installed(), torch.no_grad():
        yield


def built(family, attention):
    config = families.config_of(family)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError("it stays large")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def tiny(family):
    """Return the model with flash attention if it has that, and each sample's logits alone."""
    for attention in (flash_kernels.NAME, None):
        with contextlib.suppress(Exception):
            model = built(family, attention).eval()
            return model, logits_alone(model, samples(LENGTHS))
    assert family not in KNOWN
    pytest.skip("it does not build and run at a tiny size")


def is_accepted(model, collator):
    try:
        check_packing(model, collator)
    except PlanError:
        return False
    return True


def is_right(model, collator, alone):
    batch = collator(samples(LENGTHS))
    try:
        packed = logits_by_sample(model, batch, LENGTHS)
    except Exception:
        return False
    error = max((ours - own).abs().max() for ours, own in zip(packed, alone, strict=True))
    return error <= 1e-4 * max(own.abs().max() for own in alone)


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=marks_of(f)) for f in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
)
def test_right_or_refused(family):
    model, alone = tiny(family)
    right = [rows for rows, collator in COLLATORS.items() if is_right(model, collator, alone)]
    assert right == KNOWN.get(family, right)
    for precision in ("float32", "autocast", "bfloat16"):
        model = model.bfloat16() if precision == "bfloat16" else model
        with torch.autocast("cpu", enabled=precision == "autocast"):
            accepted = [rows for rows, each in COLLATORS.items() if is_accepted(model, each)]
        assert set(accepted) <= set(right), precision
        assert accepted == KNOWN.get(family, accepted), precision
