"""sentence-transformers: a loss object compares the texts of a row, which it tells apart by column order alone."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainguard.core.facts.base import Task
from trainguard.core.facts.text_columns import Comparison, TextLoss
from trainguard.hf.frameworks.profile import Profile, Remedy, SettingNames, TextPlan, TrainerKind

_MODULES = r"sentence_transformers\."
# These pass the row on to the loss that they hold.
_WRAPPERS = r"(MultiVector)?(Matryoshka|Matryoshka2d|AdaptiveLayer|TokenPooling)Loss|(Cached)?SpladeLoss|CSRLoss"
_WITH_MARGIN = r"(Triplet|Contrastive|MegaBatchMargin)Loss$"


def _loss_of(loss: Any) -> TextLoss | None:
    """None for a subclass of the user's, and for a loss that distils or reconstructs, where any texts may be right."""
    name = type(loss).__name__
    if not re.match(_MODULES, type(loss).__module__):
        return None
    if re.fullmatch(_WRAPPERS, name):
        return _loss_of(loss.loss)
    if re.search(r"MultipleNegatives\w*RankingLoss|GISTEmbedLoss", name):
        gathers = bool(getattr(loss, "gather_across_devices", False))
        return TextLoss(name, Comparison.RANKING, drops_false_negatives="GIST" in name, gathers=gathers)
    if re.fullmatch(r"Batch\w+TripletLoss", name):
        return TextLoss(name, Comparison.GROUPS)
    pair = TextLoss(name, Comparison.LABELLED_PAIR)
    match name.removeprefix("Sparse"):
        case "TripletLoss":
            return TextLoss(name, Comparison.TRIPLET)
        case "CoSENTLoss" | "AnglELoss":
            return replace(pair, ranks_scores=True)
        case "CosineSimilarityLoss":
            is_stock = _is_a(loss.cos_score_transformation, "Identity") and _is_a(loss.loss_fct, "MSELoss", "L1Loss")
            return replace(pair, score_range=(-1, 1)) if is_stock else pair
        case "ContrastiveLoss" | "BinaryCrossEntropyLoss":
            return replace(pair, score_range=(0, 1))
        case "OnlineContrastiveLoss":
            return replace(pair, score_range=(0, 1), is_binary=True)
        case "SoftmaxLoss" if _is_a(loss.loss_fct, "CrossEntropyLoss"):
            return replace(pair, classes=loss.num_labels)
        case "CrossEntropyLoss":
            return replace(pair, classes=getattr(loss.model, "num_labels", None))
    return None


def _is_a(module: Any, *names: str) -> bool:
    return type(module).__name__ in names


def _plan(trainer: Any, dataset_name: str | None) -> TextPlan | None:
    collator, loss = trainer.data_collator, trainer.loss
    known = _loss_of(loss.get(dataset_name) if isinstance(loss, dict) else loss)
    if known is None or not re.match(_MODULES, type(collator).__module__):
        return None

    def view_of(column: str) -> object:
        return [_for_column(option, dataset_name, column) for option in (collator.prompts, collator.router_mapping)]

    return TextPlan(
        loss=known,
        label_names=tuple(collator.valid_label_columns),
        draws_at_random=trainer.args.batch_sampler == "batch_sampler",
        view_of=view_of,
    )


def _for_column(option: Any, dataset_name: str | None, column: str) -> Any:
    """An option is one value, or a dict by column, or either of those in a dict by dataset."""
    for key in (dataset_name, column):
        if isinstance(option, dict) and key in option:
            option = option[key]
    return None if isinstance(option, dict) else option


def _remedies(trainer: Any) -> Mapping[str, Remedy]:
    """A loss with a margin is exactly 0 on each batch that meets it, which a pretrained model may do from step 1."""
    losses = trainer.loss.values() if isinstance(trainer.loss, dict) else [trainer.loss]
    if not any(re.search(_WITH_MARGIN, type(part).__name__) for loss in losses for part in loss.modules()):
        return {}
    harder = "if it stays so, every row meets the margin already: mine harder negatives, or widen the margin"
    return {"no-learning-signal": Remedy(harder, is_by_design=True)}


_ENCODER = TrainerKind(
    Task.TEXT_COLUMNS,
    settings=SettingNames(max_length=("max_seq_length",)),
    removes_columns=False,
    read_settings=lambda trainer: trainer.model,
    read_remedies=_remedies,
    read_text_plan=_plan,
)

# Its trainers differ in their models and losses, and read rows alike.
PROFILE = Profile("sentence-transformers", _MODULES, {}, fallback=_ENCODER)
