"""Tell what a model is trained to do: from transformers' auto mappings, or failing that from its class name."""

import re
from functools import cache

from trainguard.core.facts.base import Task
from trainguard.hf.model.parts import is_encoder_decoder, setting
from trainguard.hf.protocols import Model

# The first that lists a class decides, as BART is in the masked mapping too. Here SEQ2SEQ means "writes text from an
# input", which a decoder-only model does causally.
_TASK_BY_MAPPING = {
    "CAUSAL_LM": Task.CAUSAL,
    "SEQ_TO_SEQ_CAUSAL_LM": Task.SEQ2SEQ,
    "IMAGE_TEXT_TO_TEXT": Task.SEQ2SEQ,
    "VISION_2_SEQ": Task.SEQ2SEQ,
    "SPEECH_SEQ_2_SEQ": Task.SEQ2SEQ,
    "MASKED_LM": Task.MASKED,
    "SEQUENCE_CLASSIFICATION": Task.CLASSES,
    "MULTIPLE_CHOICE": Task.CLASSES,
    "IMAGE_CLASSIFICATION": Task.CLASSES,
    "AUDIO_CLASSIFICATION": Task.CLASSES,
    "VIDEO_CLASSIFICATION": Task.CLASSES,
    "TOKEN_CLASSIFICATION": Task.TAGS,
}
_TASK_BY_NAME = {
    r"ForCausalLM$|LMHeadModel$": Task.CAUSAL,
    r"ForMaskedLM$": Task.MASKED,
    r"For(Sequence|Image|Audio|Video)Classification$|ForMultipleChoice$": Task.CLASSES,
    r"ForTokenClassification$": Task.TAGS,
    r"ForConditionalGeneration$|MTModel$|EncoderDecoderModel$": Task.SEQ2SEQ,
}
# One head serves both objectives, and `config.causal` chooses.
CAUSAL_OR_MASKED = frozenset({"xlm", "flaubert"})
# They pass for causal, but XLNet predicts a permutation, Transformer-XL returns a loss for each token, and the
# labels of CSM only mark where its audio is.
OTHER_OBJECTIVES = frozenset({"csm", "transfo-xl", "xlnet"})


def task_of(model: Model) -> Task:
    mappings = mappings_of(model)
    task = _TASK_BY_MAPPING[mappings[0]] if mappings else _named_task(model)
    model_type = setting(model, "model_type")
    if task is Task.SEQ2SEQ and not is_encoder_decoder(model):
        task = Task.CAUSAL
    if task in (Task.CAUSAL, Task.MASKED) and model_type in CAUSAL_OR_MASKED:
        return Task.CAUSAL if setting(model, "causal") else Task.MASKED
    if task is Task.CAUSAL and model_type in OTHER_OBJECTIVES:
        return Task.OTHER
    return task


def task_of_class_name(name: str) -> Task:
    return next((task for pattern, task in _TASK_BY_NAME.items() if re.search(pattern, name)), Task.OTHER)


def mappings_of(model: Model) -> list[str]:
    """The mappings that list the model's class, or else the nearest of its bases."""
    for cls in type(model).__mro__:
        if found := [mapping for mapping in _TASK_BY_MAPPING if cls.__name__ in class_names_in(mapping)]:
            return found
    return []


def is_mapped_type(model_type: str | None) -> bool:
    """Whether the mappings list any head for this architecture."""
    return any(model_type in _entries(mapping) for mapping in _TASK_BY_MAPPING)


def has_masked_head(model_type: str | None) -> bool:
    return model_type in _entries("MASKED_LM")


def _named_task(model: Model) -> Task:
    tasks = (task_of_class_name(cls.__name__) for cls in type(model).__mro__)
    return next((task for task in tasks if task is not Task.OTHER), Task.OTHER)


def _entries(mapping: str) -> dict[str, str | tuple[str, ...]]:
    """Class names by model type. No version of transformers has every one of the mappings."""
    from transformers.models.auto import modeling_auto

    return getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES", {})


@cache
def class_names_in(mapping: str) -> frozenset[str]:
    names: set[str] = set()
    for entry in _entries(mapping).values():
        names.update([entry] if isinstance(entry, str) else entry)
    return frozenset(names)
