"""flash_attention_2 on the CPU. Only the two kernels are ours, so transformers dispatches."""

import contextlib
import itertools
from unittest import mock

import torch
import transformers
from transformers import modeling_flash_attention_utils as dispatch

NAME = "flash_attention_2"


def dense(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """Attend within each row. The axes are rows, tokens, heads and a head's width."""
    places = torch.arange(q.shape[1], device=q.device)
    behind = places[:, None] - places
    visible = behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool)
    if window_size[0] >= 0:
        visible = visible & (behind.abs() <= window_size[0])
    by_head = (part.transpose(1, 2) for part in (q, k, v))
    attended = torch.nn.functional.scaled_dot_product_attention(
        *by_head, visible, scale=softmax_scale, enable_gqa=True
    )
    return attended.transpose(1, 2).contiguous()


def variable_length(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    """Attend between the offsets, after the checks that the real kernel relies on."""
    offsets = cu_seqlens_q.tolist()
    assert cu_seqlens_q.dtype == torch.int32 and (offsets[0], offsets[-1]) == (0, len(q))
    spans = [slice(*ends) for ends in itertools.pairwise(offsets) if ends[0] != ends[1]]
    assert all(0 < span.stop - span.start <= max_seqlen_q for span in spans)
    options = dropout_p, softmax_scale, causal, window_size
    return torch.cat([dense(q[None, s], k[None, s], v[None, s], *options)[0] for s in spans])


@contextlib.contextmanager
def installed():
    """Let models be made with `attn_implementation=NAME`, and run."""
    stock = transformers.PreTrainedModel._check_and_adjust_attn_implementation

    def accept(model, name, *others, **options):
        if name != NAME:
            return stock(model, name, *others, **options)
        if not model._supports_flash_attn:
            raise ValueError(f"{type(model).__name__} has no flash attention")
        return name

    kernels = dense, variable_length, None, dispatch._pad_input, dispatch._unpad_input
    with (
        mock.patch.object(dispatch, "_lazy_imports", return_value=kernels),
        mock.patch.object(transformers.PreTrainedModel, stock.__name__, accept),
    ):
        dispatch.lazy_import_flash_attention(NAME)
        yield
