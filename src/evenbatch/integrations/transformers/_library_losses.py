"""Say what the losses of transformers' own models are means over. `_loss` looks them up here.

The unit follows from the model's head, with the exceptions that are listed here. The names are
those of transformers' classes: `_authors` has made sure that the model is such a class.
`tests/integrations/test_library_losses.py` holds all this to the gradient of each model.

It does not matter here whether a model divides by `num_items_in_batch`. `_weights` hands it a count
that is right either way.

- term: one summand of a loss. Its unit is what it is a mean over, such as samples or labels.
- head: the task that a model's class is for, which ends its name, such as `ForMaskedLM`.
- shifted labels: all but each row's first, as in predicting the next token.
"""

import functools
import inspect
import re
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...padding import IGNORED
from ...support import PlanError
from ._units import BATCH, LABELS, SAMPLES, SHIFTED_LABELS, SUM, Batch, Loss, Unit, labels_in

# Heads, as patterns for the end of a class's name.
_LANGUAGE_HEADS = (
    "For(CausalLM|ConditionalGeneration|CausalImageModeling|VisionText2Text|ProteinText2Text"
    "|SpeechToText|TextToText)|LMHead(Model)?|DoubleHeadsModel|EncoderDecoderModel|MTModel"
    "|BertGenerationDecoder|SeamlessM4T(v2)?(Model|ForTextToSpeech|ForSpeechToSpeech)"
)
_TOKEN_HEADS = "For(MaskedLM|TokenClassification)"
_CLASS_HEADS = (
    r"For(Sequence|Image|Video|Audio|Entity\w*|ImagesAndText)Classification\w*"
    "|For(MultipleChoice|NextSentencePrediction|XVector|VisualReasoning)"
)
_SPAN_HEADS = "ForQuestionAnswering(Simple)?"


def _count_classes(batch: Batch) -> Any:
    """Count the samples that have a class.

    Labels that are floats are scores, or several classes for each sample. All of those count.
    """
    labels = labels_in(batch)
    return labels.numel() if labels.is_floating_point() else (labels >= 0).sum()


def _count_spans(batch: Batch) -> Any:
    """Count the answers that start inside the text. The loss skips the others."""
    return (batch["start_positions"] < batch["input_ids"].shape[-1]).sum()


def _count_attended(unit: str, batch: Batch) -> Any:
    """Count the labels at the tokens that `attention_mask` keeps."""
    is_counted = labels_in(batch, unit) != IGNORED
    if (mask := batch.get("attention_mask")) is not None:
        # Shifted labels lack each row's first place, so the mask is lined up with their end.
        is_counted = is_counted & (mask[..., -is_counted.shape[-1] :] != 0)
    return is_counted.sum()


def _count_all_labels(batch: Batch) -> Any:
    """Count all labels, for a loss that ignores none."""
    return labels_in(batch).numel()


def _count_masked_patches(batch: Batch) -> Any:
    """Count the patches of the images or videos that the model must fill in."""
    return batch["bool_masked_pos"].sum()


def _count_labelled_pixels(ignored: int, batch: Batch) -> Any:
    """Count the pixels whose label is not `ignored`."""
    return (labels_in(batch) != ignored).sum()


# Models whose unit is not that of their head.
_EXCEPTIONS: dict[Unit, str] = {
    # These expect labels that are shifted already.
    LABELS: "(Bart|BigBirdPegasus|Blenderbot|BlenderbotSmall|CpmAnt|MBart|Marian|Mvp|PLBart|Pegasus"
    "|ProphetNet|TrOCR|Whisper)ForCausalLM|(Flaubert|XLM)WithLMHeadModel|XLNetLMHeadModel"
    "|Pix2StructTextModel|BeitForMaskedImageModeling",
    SHIFTED_LABELS: "BlipForQuestionAnswering",
    SAMPLES: "(Flaubert|XLM|XLNet|Vilt|VisualBert)ForQuestionAnswering|ViTMAEForPreTraining",
    _count_classes: "LxmertForQuestionAnswering",
    _count_masked_patches: "VideoMAEForPreTraining",
    functools.partial(
        _count_attended, LABELS
    ): "(BioGpt|Mra|XLMRobertaXL|Yoso)ForTokenClassification|(Electra|Funnel)ForPreTraining",
    functools.partial(
        _count_attended, SHIFTED_LABELS
    ): "(GraniteSpeech|GraniteSpeechPlus|Qwen2Audio)ForConditionalGeneration",
}
# Models with a usual head and a loss of their own kind, for which there is no rule.
_WITHOUT_RULE = r"(Bros|Clvp|Tapas|PocketTTS|GradiumPhononTTS)\w*(Token|Question|Conditional)\w+"
# Models that add up means over different things, and return only the sum.
_MIXED = (
    r"Musicgen\w+|(Csm|HiggsAudioV2|Moshi|VibeVoice)ForConditionalGeneration"
    "|(Flava|Lxmert|RoCBert)ForPreTraining"
)
# Models whose loss is such a sum only if a batch has this entry.
_MIXED_WITH = {
    "LukeForMaskedLM": "entity_labels",
    "GraniteDoclingForConditionalGeneration": "router_labels",
}
# Models that predict masked tokens and one class for each sample: that class's labels and scores.
_WITH_SENTENCE_TASK = {
    "AlbertForPreTraining": ("sentence_order_label", "sop_logits"),
    "VisualBertForPreTraining": ("sentence_image_labels", "seq_relationship_logits"),
    **{
        f"{family}ForPreTraining": ("next_sentence_label", "seq_relationship_logits")
        for family in ("Bert", "BigBird", "Ernie", "FNet", "MegatronBert", "MobileBert")
    },
}


def loss_of_model(model_class: type, config: Any, has_prompt: bool = False) -> Loss | None:
    """Return the loss that this class of transformers computes, or None if there is no rule.

    Args:
        has_prompt: PEFT puts virtual tokens before each row, so its first label is predicted too.
    """
    name = model_class.__name__
    if name in _WITH_SENTENCE_TASK:
        return _pretraining_loss(*_WITH_SENTENCE_TASK[name])
    unit = _unit_of(model_class, config)
    if unit is None or has_mixed_terms(model_class, config):
        return None
    if has_prompt and unit == SHIFTED_LABELS:
        unit = LABELS
    if name in _MIXED_WITH:  # only a batch can show whether the loss has a second term
        return Loss.of(functools.partial(_count_unless_mixed, name, str(unit)))
    return Loss.of(unit)


def _unit_of(model_class: type, config: Any) -> Unit | None:
    """Return the unit of a model whose loss is a single term, or None if there is no rule."""
    name = model_class.__name__

    def has_head(pattern: str) -> bool:
        return re.search(f"({pattern})$", name) is not None

    for unit, pattern in _EXCEPTIONS.items():
        if re.fullmatch(pattern, name):
            return unit
    if re.fullmatch(_WITHOUT_RULE, name):
        return None
    if has_head(_LANGUAGE_HEADS):
        # An encoder-decoder shifts its decoder's inputs, and leaves the labels as they are.
        is_decoder_only = getattr(config, "use_decoder_only_language_model", True)
        return SHIFTED_LABELS if is_decoder_only and not config.is_encoder_decoder else LABELS
    if has_head(_TOKEN_HEADS):
        return LABELS
    if has_head(_CLASS_HEADS):
        # transformers also takes a single output for a regression, where no sample is ignored.
        is_regression = getattr(config, "problem_type", None) == "regression"
        return SAMPLES if is_regression or config.num_labels == 1 else _count_classes
    if has_head(_SPAN_HEADS):
        return _count_spans
    if has_head("ForCTC"):
        return SUM if config.ctc_loss_reduction == "sum" else SAMPLES
    if has_head("ForAudioFrameClassification"):
        return _count_all_labels
    if has_head("ForMaskedImageModeling"):
        return _count_masked_patches
    if has_head("ForSemanticSegmentation") and hasattr(config, "semantic_loss_ignore_index"):
        return functools.partial(_count_labelled_pixels, config.semantic_loss_ignore_index)
    # Models like CLIP take `return_loss` in place of labels, and match each sample against the
    # others in its batch.
    arguments = inspect.signature(model_class.forward).parameters  # type: ignore[attr-defined]
    return BATCH if has_head("Model") and "return_loss" in arguments else None


def has_mixed_terms(model_class: type, config: Any) -> bool:
    """Return whether a model adds up means over different things, and returns only their sum."""
    # Bamba's z-loss is a mean over all places, padding included.
    has_z_loss = model_class.__name__ == "BambaForCausalLM" and config.z_loss_coefficient > 0
    return has_z_loss or re.fullmatch(_MIXED, model_class.__name__) is not None


def mixed_terms_error(code_name: str) -> PlanError:
    """Return the error for a loss that no single unit fits."""
    return PlanError(
        f"The loss of {code_name} adds up means over different things, so no single unit is right "
        "for it. Either keep batches of one count, which then count equally as they do without "
        "evenbatch: pass loss_unit='batch', and give batching batch_size in place of a cap. Or "
        "compute the terms in a compute_loss of your own, return them as a dict, and give "
        "loss_unit a unit for each."
    )


def _count_unless_mixed(name: str, unit: str, batch: Batch) -> Any:
    """Count a batch's labels, or raise `PlanError` if that batch gives the model a second term."""
    if batch.get(_MIXED_WITH[name]) is not None:
        raise mixed_terms_error(f"{name} with {_MIXED_WITH[name]}")
    return (labels_in(batch, unit) != IGNORED).sum()


def _pretraining_loss(label_name: str, scores_name: str) -> Loss:
    """Describe the loss of BERT's pretraining, as the two terms "tokens" and "sentences".

    The first is a mean over the masked tokens. The second is a mean over the samples, each of which
    has one class, such as whether its second sentence follows its first. The two need different
    weights, but the model returns only their sum, so the `Loss` gets a function that splits it.

    Args:
        label_name: the batch's entry that has each sample's class.
        scores_name: the model's output that has the logits for those classes.
    """

    def count_sentences(batch: Batch) -> Any:
        """Count the samples that have a class, which the second term is a mean over."""
        labels = batch.get(label_name)
        return 0 if labels is None else (labels != IGNORED).sum()

    def split(loss: torch.Tensor, outputs: Any, batch: Batch) -> dict[str, torch.Tensor]:
        """Split the model's loss into its terms: compute the second again, and subtract it."""
        labels = batch.get(label_name)
        if labels is None:
            return {"tokens": loss, "sentences": torch.zeros_like(loss)}
        scores = outputs[scores_name]
        sentence_loss = torch.nn.functional.cross_entropy(
            scores, labels.flatten().to(scores.device)
        )
        return {"tokens": loss - sentence_loss, "sentences": sentence_loss}

    return Loss({"tokens": LABELS, "sentences": count_sentences}, split=split)


def smoothed_loss(model: Any) -> Loss:
    """Return the loss that the Trainer computes from any model's logits, under label smoothing."""
    # `Trainer.compute_loss` decides by this name whether it shifts the labels.
    is_causal = type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return Loss.of(SHIFTED_LABELS if is_causal else LABELS)
