"""TRL: its trainers tokenize and truncate raw rows in their constructors."""

from dataclasses import replace

from trainguard.core.facts.base import Task
from trainguard.hf.frameworks.profile import TEXT_COLUMN, Loss, Profile, Remedy, SettingNames, TrainerKind

_SETTINGS = SettingNames(
    max_length=("max_length",),
    truncation_mode="truncation_mode",
    packing="packing",
    text_column="dataset_text_field",
    preparation="dataset_kwargs",
)
_PAIR_COLUMNS = (("prompt", "chosen", "rejected"), ("chosen", "rejected"))

SFT = TrainerKind(
    Task.CAUSAL,
    Loss.OF_MODEL,
    columns=(("prompt", "completion"), ("messages",), ("conversations",), (TEXT_COLUMN,)),
    settings=replace(_SETTINGS, max_length=("max_length", "max_seq_length")),
    turns_cache_off=True,
    drops_rows_by_index=True,
)
_PAIRS = TrainerKind(Task.PAIRS, columns=_PAIR_COLUMNS, settings=_SETTINGS, drops_rows_by_index=True)
_KTO = TrainerKind(Task.KTO, columns=(("prompt", "completion", "label"), *_PAIR_COLUMNS), settings=_SETTINGS)
_ONLINE = TrainerKind(
    Task.ONLINE, columns=(("prompt",),), settings=_SETTINGS, known_by=("reward_funcs", "num_generations")
)
_DISTILLATION = TrainerKind(Task.DISTILLATION, settings=_SETTINGS)
_POLICY_ALONE = {"checkpoint-differs": Remedy("nothing: it saves the policy without its critic", is_by_design=True)}
_PPO = TrainerKind(settings=_SETTINGS, read_remedies=lambda _: _POLICY_ALONE)

PROFILE = Profile(
    "TRL",
    r"trl\.",
    {
        "SFTTrainer": SFT,
        "DPOTrainer": _PAIRS,
        "ORPOTrainer": _PAIRS,
        "CPOTrainer": _PAIRS,
        "RewardTrainer": replace(_PAIRS, task=Task.REWARD),
        "KTOTrainer": _KTO,
        "GRPOTrainer": _ONLINE,
        "RLOOTrainer": _ONLINE,
        "PPOTrainer": _PPO,
        "GKDTrainer": _DISTILLATION,
        "GOLDTrainer": _DISTILLATION,
        "DistillationTrainer": _DISTILLATION,
        "ServerDistillationTrainer": _DISTILLATION,
        "AsyncDistillationTrainer": _DISTILLATION,
        "IWOPDTrainer": _DISTILLATION,
        "SDFTTrainer": _DISTILLATION,
    },
    fallback=TrainerKind(settings=_SETTINGS),
)
