"""A healthy run of each of TRL's less usual trainers gives no finding, and crashes no check.

Those that need a generation server are left out, and so is the replay buffer of TRL 0.24, which crashes by itself.
"""

import importlib
import inspect
import tempfile

import pytest
import transformers as hf

from tests import kit
from trainguard import TrainGuard

PROMPTS = [{"prompt": [kit.user(question)], "privileged_context": right} for question, right, _ in kit.facts(8)]
STEPS = [
    {"prompt": question, "completions": [right, wrong], "labels": [True, False]}
    for question, right, wrong in kit.facts(8)
]
GROUPS = {"num_generations": 2, "max_completion_length": 4}
SAMPLED = {"max_new_tokens": 4, "max_length": 64}
EPISODES = {"total_episodes": 4, "response_length": 4, "num_sample_generations": 0}
PAIRED = {"max_length": 64, "max_prompt_length": 32, "remove_unused_columns": False}

# The module, the name before "Trainer", the stacks that have it there, its rows, and its settings.
TRAINERS = [
    ("trl", "Distillation", ["new"], PROMPTS, {"max_completion_length": 4}),
    ("trl.experimental.gkd", "GKD", ["new"], kit.chats(8), SAMPLED),
    ("trl.experimental.gmpo", "GMPO", ["new"], PROMPTS, GROUPS),
    ("trl.experimental.gold", "GOLD", ["new"], kit.chats(8), {"max_completion_length": 4}),
    ("trl.experimental.iw_opd", "IWOPD", ["new"], kit.chats(8), {"max_completion_length": 4}),
    ("trl.experimental.kto", "KTO", ["new"], kit.kto_rows(n=8), {}),
    ("trl.experimental.online_dpo", "OnlineDPO", ["new"], PROMPTS, SAMPLED),
    ("trl.experimental.sdft", "SDFT", ["new"], PROMPTS, GROUPS),
    ("trl.experimental.sdpo", "SDPO", ["new"], PROMPTS, GROUPS),
    ("trl.experimental.bema_for_ref_model", "DPO", ["new", "mid"], kit.pairs(), {}),
    ("trl.experimental.gfpo", "GFPO", ["mid"], PROMPTS, GROUPS),
    ("trl.experimental.gspo_token", "GRPO", ["mid"], PROMPTS, GROUPS),
    ("trl", "BCO", ["mid"], kit.kto_rows(n=8), PAIRED),
    ("trl", "GKD", ["mid"], kit.chats(8), SAMPLED),
    ("trl", "NashMD", ["mid"], PROMPTS, SAMPLED),
    ("trl", "OnlineDPO", ["mid"], PROMPTS, SAMPLED),
    ("trl", "PPO", ["mid"], None, {**EPISODES, "save_strategy": "steps", "save_steps": 1}),
    ("trl", "PRM", ["mid"], STEPS, {}),
    ("trl", "XPO", ["mid"], PROMPTS, SAMPLED),
    ("trl", "CPO", ["old", "mid"], kit.pairs(), PAIRED),
    ("trl", "ORPO", ["old", "mid"], kit.pairs(), PAIRED),
]


def build(module, name, rows, settings, guard):
    module, tok = importlib.import_module(module), kit.tokenizer(padding_side="left")
    cls = getattr(module, f"{name}Trainer")
    config = getattr(module, f"{name}Config", None) or getattr(importlib.import_module("trl"), f"{name}Config")

    def scorer():
        return loaded(kit.llama(tok, hf.LlamaForSequenceClassification, num_labels=1))

    if name == "BCO":
        pytest.importorskip("sklearn")

    def loaded(model):
        """Some trainers load a second copy, or a tokenizer, from their model's folder."""
        folder = tempfile.mkdtemp(dir=".")
        model.save_pretrained(folder)
        tok.save_pretrained(folder)
        return type(model).from_pretrained(folder)

    head = hf.LlamaForTokenClassification if name == "PRM" else hf.LlamaForCausalLM
    offered = {
        "model": loaded(kit.llama(tok, head)),
        "args": kit.arguments(config, learning_rate=1e-6, **settings),
        "train_dataset": kit.table(rows or [{"input_ids": kit.ids(tok, question)} for question, _, _ in kit.facts(8)]),
        kit.TOKENIZER: tok,
        "callbacks": [guard],
        "ref_model": loaded(kit.llama(tok)),
        "teacher_model": loaded(kit.llama(tok, initializer_range=0.1)),
        "reward_funcs": scorer(),
        "reward_processing_classes": tok,
    }
    if name == "PPO":
        offered.update(reward_model=scorer(), value_model=scorer())
    constructors = [vars(parent)["__init__"] for parent in cls.__mro__ if "__init__" in vars(parent)]
    # Some pass their arguments on to a parent.
    taken = next(names for one in constructors if "callbacks" in (names := inspect.signature(one).parameters))
    return cls(**{key: value for key, value in offered.items() if key in taken})


@pytest.mark.parametrize(
    ("module", "name", "rows", "settings"),
    [
        pytest.param(module, name, rows, settings, id=f"{module}.{name}")
        for module, name, stacks, rows, settings in TRAINERS
        if kit.STACK in stacks
    ],
)
def test_healthy_run_is_quiet_and_crashes_no_check(module, name, rows, settings):
    guard = TrainGuard()
    build(module, name, rows, settings, guard).train()
    assert not guard.report.crashed, str(guard.report)
    assert guard.report.passed and not kit.codes(guard.report.findings), str(guard.report)
