import importlib

import torch
import transformers as hf
import trl
from peft import get_peft_model

from tests import kit
from tests.checks.preference.test_rollouts import online
from tests.checks.pretrained.test_checkpoints import other_tokenizer, saved
from tests.checks.scenarios import error, healthy, warning
from tests.kit import dpo, llama


def gkd(guard, teacher, rows=None, **settings):
    module = importlib.import_module("trl.experimental.gkd") if kit.STACK == "new" else trl
    tok = kit.tokenizer()
    args = kit.arguments(module.GKDConfig, lmbda=0.0, **settings)
    rows = kit.table(rows or kit.chats())
    return module.GKDTrainer(llama(tok), teacher, args, train_dataset=rows, processing_class=tok, callbacks=[guard])


def teacher_saved_with(tok):
    return hf.LlamaForCausalLM.from_pretrained(saved(llama(kit.tokenizer(), hidden_size=32), tok))


def scorer(**config):
    model = llama(kit.tokenizer(), hf.LlamaForSequenceClassification, num_labels=1, **config)
    return hf.LlamaForSequenceClassification.from_pretrained(saved(model))


def opinionated(tok):
    model = llama(tok)
    with torch.no_grad():
        model.lm_head.weight.mul_(30)
    return model


@error("checkpoint-vocabulary-differs", "the teacher", "GOLDTrainer", stack="mid")
def teacher_with_another_tokenizer(guard, fix):
    tok = kit.tokenizer() if fix.says("use a teacher with the student's tokenizer") else other_tokenizer()
    return gkd(guard, teacher_saved_with(tok))


@healthy("checkpoint-vocabulary-differs", "other-model-unusable", "new-head-never-trained", stack="mid")
def wider_teacher_with_the_same_tokenizer(guard):
    return gkd(guard, teacher_saved_with(kit.tokenizer()))


@healthy("other-model-drops-out", "other-model-overrun", stack="mid")
def teacher_with_dropout_that_the_trainer_turns_off(guard):
    return gkd(guard, kit.gpt2(kit.tokenizer()))


@error("other-model-overrun", "max_length=16", stack="mid")
def teacher_with_a_short_position_table(guard, fix):
    return gkd(guard, kit.gpt2(kit.tokenizer(), n_positions=16), **fix.settings())


@error("other-model-overrun", "the reference model", "resize_token_embeddings", stack="mid")
def reference_with_a_smaller_table(guard, fix):
    reference = llama(kit.tokenizer(), vocab_size=300)
    if fix:
        fix.run("resize_token_embeddings(", resize_token_embeddings=reference.resize_token_embeddings)
    return dpo(guard, models=lambda tok: [llama(tok), reference])


@error("other-model-unusable", "NaN", stack="mid")
def teacher_from_a_diverged_run(guard, fix):
    teacher = llama(kit.tokenizer())
    if not fix.says("load an earlier checkpoint"):
        teacher.model.norm.weight.data[3] = torch.nan
    return gkd(guard, teacher)


@warning("new-head-never-trained", "score.weight", stack="mid")
def language_model_as_reward_model(guard, fix):
    if fix.says("trained and saved as LlamaForSequenceClassification"):
        return online(guard, saved(llama(kit.tokenizer(), hf.LlamaForSequenceClassification, num_labels=1)))
    return online(guard, saved(llama(kit.tokenizer())))


@healthy("new-head-never-trained", "other-model-drops-out", stack="mid")
def saved_reward_model(guard):
    return online(guard, scorer(attention_dropout=0.1))


@warning("other-model-drops-out", "trainer.reward_funcs[0].eval()", stack="mid")
def reward_model_in_training_mode(guard, fix):
    trainer = online(guard, scorer(attention_dropout=0.1).train())
    if fix:
        fix.run("trainer.reward_funcs[0].eval()", trainer=trainer)
    return trainer


@warning("reference-not-the-start", "another checkpoint")
def kto_reference_from_another_stage(guard, fix):
    def models(tok):
        policy = llama(tok)
        if fix.says("save the policy as it is now, and load both the policy and the reference from that folder"):
            policy.save_pretrained("policy")
            return [hf.LlamaForCausalLM.from_pretrained("policy") for _ in range(2)]
        return [policy, opinionated(tok)]

    return kit.kto(guard, models=models)


@healthy("reference-not-the-start", stack="mid")
def reference_in_half_precision(guard):
    return dpo(guard, models=lambda tok: [opinionated(tok), opinionated(tok).bfloat16()])


@healthy("reference-not-the-start", stack="mid")
def new_adapter_with_dropout(guard):
    return dpo(guard, models=lambda tok: [get_peft_model(opinionated(tok), kit.lora(lora_dropout=0.1)), None])


@healthy(stack="mid")
def second_call_of_train(guard):
    trainer = dpo(guard, learning_rate=0.03)
    trainer.train()
    return trainer
