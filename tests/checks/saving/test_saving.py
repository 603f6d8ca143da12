import dataclasses
from pathlib import Path

import numpy as np
import peft
import safetensors.torch
import torch
import transformers as hf
from peft import get_peft_model
from safetensors.torch import save_file

from tests import kit
from tests.checks.pretrained.test_checkpoints import saved
from tests.checks.scenarios import error, healthy, warning

SAVING = {"save_strategy": "steps", "save_steps": 2}
BEFORE_STEP_ONE = ("config-not-saveable", "weights-not-saveable", "saved-keys-wrong", "trained-weights-not-saved")


def llama(**config):
    return kit.llama(kit.tokenizer(), **config)


def saving(guard, model, **settings):
    return kit.trainer(guard, model=model, **{**SAVING, **settings})


def classifying(guard, model):
    rows = [{"input_ids": row["input_ids"], "labels": i % 2} for i, row in enumerate(kit.chat_rows(kit.tokenizer()))]
    return saving(guard, model, rows=rows, collator=hf.DataCollatorWithPadding(kit.tokenizer()))


def edited(config, fix):
    for name, value in fix.settings().items():
        setattr(config, name, value)


def run_the_rest(fix, words, **names):
    """Run the statements that follow these words in the fix."""
    assert fix.says(words)
    exec(fix.finding.fix.partition(words)[2], names)


def sampling_without_do_sample(fix=None):
    """transformers 4.41 refuses it only where warnings are shown, which they are not in these tests."""
    model = llama()
    model.generation_config.temperature = 0.7
    if fix:
        edited(model.generation_config, fix)
    return model


class Plain(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.inner(input_ids, attention_mask, labels=labels).loss}


def writing(change, also=lambda model, folder: None):
    """A trainer class that saves `change(state)`."""

    class OwnSave(hf.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            state = {key: tensor.clone() for key, tensor in change(self.model.state_dict()).items()}
            save_file(state, f"{output_dir}/model.safetensors", metadata={"format": "pt"})
            also(self.model, output_dir)

    return OwnSave


def with_unfrozen(part, model=None, **lora):
    model = get_peft_model(model or llama(), kit.lora(**lora))
    for name, weight in model.named_parameters():
        if part in name:
            weight.requires_grad = True
    return model


@healthy(*BEFORE_STEP_ONE, "model-differs-from-config", "checkpoint-differs")
def whole_model_with_tied_and_resized_embeddings(guard):
    model = llama(tie_word_embeddings=True)
    model.resize_token_embeddings(512)
    model.generation_config.do_sample, model.generation_config.temperature = True, 0.7
    return saving(guard, model)


# Configs


@error("config-not-saveable", "model.generation_config.do_sample=True", stack="mid")
def temperature_without_sampling(guard, fix):
    return saving(guard, sampling_without_do_sample(fix))


@error("config-not-saveable", "model.generation_config.length_penalty=", stack="mid")
def length_penalty_without_beams(guard, fix):
    model = llama()
    model.generation_config.length_penalty = 2.0
    edited(model.generation_config, fix)
    return saving(guard, model)


@warning("config-not-saveable", "a save would crash", stack="mid")
def bad_config_and_a_script_that_saves_later(guard, fix):
    trainer = kit.trainer(guard, model=sampling_without_do_sample(fix))
    trainer.train()
    if fix:
        trainer.save_model()


@healthy(noted=["config-not-saveable"], stack="mid")
def bad_generation_config_that_an_adapter_never_writes(guard):
    return saving(guard, get_peft_model(sampling_without_do_sample(), kit.lora()))


@error("config-not-saveable", "class_weights", "tolist")
def array_in_the_models_config(guard, fix):
    model = llama()
    model.config.class_weights = np.ones(2).tolist() if fix.says(".tolist()") else np.ones(2)
    return saving(guard, model)


@error("config-not-saveable", "del model.config.max_length", stack="new")
def generation_setting_in_the_models_config(guard, fix):
    model = llama()
    model.config.max_length = 64
    if fix:
        run_the_rest(fix, "move them: ", model=model)
        assert model.generation_config.max_length == 64
    return saving(guard, model)


@error("config-not-saveable", "peft_config", "lora_alpha")
def numpy_number_in_the_adapters_config(guard, fix):
    return saving(guard, get_peft_model(llama(), kit.lora(lora_alpha=4 if fix.says("int()") else np.int64(4))))


@error("config-not-saveable", "tokenizer.init_kwargs", "device")
def device_given_to_the_tokenizer(guard, fix):
    device = "cpu" if fix.says("str()") else torch.device("cpu")
    return saving(guard, llama(), tok=hf.PreTrainedTokenizerFast.from_pretrained(kit.tokenizer_folder(), device=device))


def weigh(row):
    return 1.0


@error("config-not-saveable", "pickle refuses its weigh")
def lambda_in_the_arguments(guard, fix):
    trainer = saving(guard, llama())
    trainer.args.weigh = weigh if fix.says("a function at the top level of a module") else lambda row: 1.0
    return trainer


@dataclasses.dataclass
class TopLevelArguments(hf.TrainingArguments):
    margin: float = 0.1


@error("config-not-saveable", "top level")
def arguments_of_a_local_class(guard, fix):
    @dataclasses.dataclass
    class Arguments(hf.TrainingArguments):
        margin: float = 0.1

    tok = kit.tokenizer()
    cls = TopLevelArguments if fix.says("define the class at the top level of a module") else Arguments
    rows, collator = kit.table(kit.chat_rows(tok)), hf.DataCollatorForSeq2Seq(tok)
    return hf.Trainer(llama(), kit.arguments(cls, **SAVING), collator, rows, callbacks=[guard])


@healthy("config-not-saveable")
def lambda_as_the_schedule(guard):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    return saving(guard, model, extra={"optimizers": (optimizer, scheduler)})


# Weights that safetensors refuses


def saving_ties(guard, fix, model):
    class Copies(hf.Trainer):
        def _save(self, output_dir, state_dict=None):
            run_the_rest(fix, "to call ", super=lambda: super(Copies, self), self=self, output_dir=output_dir)

    if not fix or fix.finding.edits:
        return saving(guard, model, **fix.settings())
    return saving(guard, model, cls=Copies)


@error("weights-not-saveable", "inner.lm_head.weight = inner.model.embed_tokens.weight")
def tied_model_inside_a_plain_module(guard, fix):
    return saving_ties(guard, fix, Plain(llama(tie_word_embeddings=True)))


def reloaded(model):
    return kit.weights(type(model).from_pretrained("out/checkpoint-2"))


@error("weights-not-saveable", "does not declare this tie")
def layers_tied_by_hand(guard, fix):
    model = llama()
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    saving_ties(guard, fix, model).train()
    assert kit.same_weights(reloaded(model), kit.weights(model))


@error("weights-not-saveable", "contiguous()")
def transposed_weight_in_a_plain_module(guard, fix):
    model = Plain(llama())
    layer = model.inner.model.layers[0].self_attn.q_proj
    layer.weight = torch.nn.Parameter(layer.weight.detach().T)
    if fix:
        run_the_rest(fix, "before training, run: ", model=model)
    return saving(guard, model)


@healthy("weights-not-saveable", "checkpoint-differs")
def untied_model_inside_a_plain_module(guard):
    return saving(guard, Plain(llama()))


@healthy(noted=["weights-not-saveable"])
def ties_that_the_script_saves_with_safetensors(guard):
    model = Plain(llama(tie_word_embeddings=True))
    kit.trainer(guard, model=model).train()
    safetensors.torch.save_model(model, "model.safetensors")


@healthy("checkpoint-differs", skipped=["weights-not-saveable", "trained-weights-not-saved"])
def ties_that_the_users_own_save_copies(guard):
    return saving(guard, Plain(llama(tie_word_embeddings=True)), cls=writing(dict))


# Keys


def without_tracing(trainer):
    with torch.compiler.set_stance("force_eager"):
        trainer.train()


def compiled(module, fix):
    if fix.says("compile in place with module.compile()"):
        module.compile(backend="eager")
        return module
    return torch.compile(module, backend="eager")


@error("saved-keys-wrong", "_orig_mod", "torch_compile=True")
def adapter_on_a_compiled_base(guard, fix):
    model = get_peft_model(compiled(llama(), fix), kit.lora())
    without_tracing(saving(guard, model, remove_unused_columns=False))


@error("saved-keys-wrong", "model._orig_mod.")
def compiled_decoder(guard, fix):
    model = llama()
    model.model = compiled(model.model, fix)
    without_tracing(saving(guard, model))


@warning("saved-keys-wrong", "without its weights", stack="mid")
def compiled_peft_model_given_to_the_trainer(guard, fix):
    model = compiled(get_peft_model(llama(), kit.lora()), fix)
    without_tracing(saving(guard, model, remove_unused_columns=False))


@error("saved-keys-wrong", "apply it once")
def adapter_added_twice(guard, fix):
    model = get_peft_model(llama(), kit.lora())
    if fix.says("merge it, save the merged model, and load that as the base"):
        model = hf.LlamaForCausalLM.from_pretrained(saved(model.merge_and_unload()))
    return saving(guard, get_peft_model(model, kit.lora()), remove_unused_columns=False)


@healthy("saved-keys-wrong", "checkpoint-differs")
def decoder_compiled_in_place(guard):
    model = llama()
    model.model.compile(backend="eager")
    without_tracing(saving(guard, model))


# Weights that are left out


@warning("trained-weights-not-saved", "modules_to_save=['input_layernorm', 'post_attention_layernorm', 'norm']")
def norms_unfrozen_by_hand(guard, fix):
    return saving(guard, get_peft_model(llama(), kit.lora(**fix.settings())) if fix else with_unfrozen("norm"))


@warning("trained-weights-not-saved", "merge_and_unload")
def adapted_layer_unfrozen_by_hand(guard, fix):
    if fix.says("name their modules in modules_to_save and not in target_modules"):
        return saving(guard, get_peft_model(llama(), kit.lora(target_modules=["v_proj"], modules_to_save=["q_proj"])))
    return saving(guard, with_unfrozen("q_proj"))


@healthy("trained-weights-not-saved", "new-weights-not-saved", "merge-changes-tied-weights", "checkpoint-differs")
def norms_biases_and_head_named_in_the_config(guard):
    config = kit.lora(modules_to_save=["norm", "lm_head"], bias="all")
    return saving(guard, get_peft_model(llama(attention_bias=True), config))


@healthy("trained-weights-not-saved", "checkpoint-differs", stack="mid")
def resized_embeddings_that_peft_saves_by_itself(guard):
    model = hf.LlamaForCausalLM.from_pretrained(saved(llama()))
    model.resize_token_embeddings(512)
    return saving(guard, with_unfrozen("embed_tokens", model))


@healthy("trained-weights-not-saved", skipped=["checkpoint-differs"])
def prompt_with_an_encoder(guard):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
    return saving(guard, get_peft_model(llama(), config))


@healthy(noted=["trained-weights-not-saved"])
def unfrozen_norms_kept_by_a_callback(guard):
    class SaveNorms(hf.TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            torch.save({name: one for name, one in model.named_parameters() if "norm" in name}, "norms.pt")

    trainer = saving(guard, with_unfrozen("norm"))
    trainer.add_callback(SaveNorms())
    return trainer


def deberta_with_adapter(**lora):
    sizes = {"hidden_size": 16, "pooler_hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    folder = saved(hf.DebertaV2Model(hf.DebertaV2Config(vocab_size=480, num_hidden_layers=1, **sizes)))
    model = hf.DebertaV2ForSequenceClassification.from_pretrained(folder)
    return get_peft_model(model, kit.lora(task_type="SEQ_CLS", target_modules=["query_proj"], **lora))


@warning("new-weights-not-saved", "'pooler.dense'")
def new_pooler_under_an_adapter(guard, fix):
    return classifying(guard, deberta_with_adapter(**fix.settings()))


@healthy("new-weights-not-saved")
def new_pooler_in_modules_to_save(guard):
    return classifying(guard, deberta_with_adapter(modules_to_save=["pooler.dense"]))


# A model that its config does not describe


def deepen_the_head(model):
    model.classifier = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    return model


class DeeperBert(hf.BertForSequenceClassification):
    def __init__(self, config):
        super().__init__(config)
        deepen_the_head(self)


@warning("model-differs-from-config", "classifier.0.weight", "subclass")
def head_replaced_by_a_deeper_one(guard, fix):
    if fix.says("add them in the __init__ of a subclass of BertForSequenceClassification"):
        return classifying(guard, kit.bert(kit.tokenizer(), DeeperBert))
    return classifying(guard, deepen_the_head(kit.bert(kit.tokenizer())))


@warning("model-differs-from-config", "num_hidden_layers = 1")
def layer_removed_by_hand(guard, fix):
    model = kit.bert(kit.tokenizer())
    model.config.num_hidden_layers = 1 if fix.says("model.config.num_hidden_layers = 1") else 2
    return classifying(guard, model)


@warning("model-differs-from-config", "layer_types", stack="mid")
def layer_removed_from_a_model_that_lists_its_layers(guard, fix):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = hf.Qwen2ForCausalLM(hf.Qwen2Config(vocab_size=480, num_hidden_layers=2, **sizes))
    del model.model.layers[1]
    if fix.says("model.config.num_hidden_layers = 1, and give model.config.layer_types one entry for each"):
        model.config.num_hidden_layers = 1
        del model.config.layer_types[1]
    saving(guard, model).train()
    if fix:
        assert kit.same_weights(reloaded(model), kit.weights(model))


@warning("model-differs-from-config", "(512, 16)", "resize_token_embeddings")
def embeddings_replaced_by_larger_ones(guard, fix):
    model = kit.bert(kit.tokenizer())
    if fix.says("use resize_token_embeddings"):
        model.resize_token_embeddings(512)
    else:
        model.set_input_embeddings(torch.nn.Embedding(512, 16))
    return classifying(guard, model)


@healthy("model-differs-from-config")
def head_replaced_by_one_like_it(guard):
    model = kit.bert(kit.tokenizer())
    model.classifier = torch.nn.Linear(16, 2)
    return classifying(guard, model)


# Merging


# After this fix peft 0.11 leaves the merged model's config tied, which the guard then notes.
@warning("merge-changes-tied-weights", "model.embed_tokens as well as lm_head", stack="mid")
def adapter_on_a_tied_head(guard, fix):
    layers = {"target_modules": ["q_proj", "lm_head"]}
    if fix.says("move lm_head from target_modules to modules_to_save"):
        layers = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    return saving(guard, get_peft_model(llama(tie_word_embeddings=True), kit.lora(**layers)))


@healthy("merge-changes-tied-weights", "checkpoint-differs")
def adapter_on_an_untied_head(guard):
    return saving(guard, get_peft_model(llama(), kit.lora(target_modules=["lm_head"])))


@healthy("merge-changes-tied-weights", "trained-weights-not-saved", "checkpoint-differs", stack="mid")
def trainable_tokens_in_tied_embeddings(guard):
    return saving(guard, get_peft_model(llama(tie_word_embeddings=True), kit.lora(trainable_token_indices=[1, 2])))


# The first checkpoint


def without_the_head(state):
    return {key: tensor for key, tensor in state.items() if "lm_head" not in key}


@warning("checkpoint-differs", "lacks 1 of 12", "lm_head.weight", "OwnSave._save")
def own_save_forgets_the_head(guard, fix):
    return saving(guard, llama(), cls=writing(dict if fix.says("save every weight") else without_the_head))


@warning("checkpoint-differs", "from before training")
def own_save_writes_an_early_copy(guard, fix):
    model = llama()
    early = kit.weights(model)
    return saving(guard, model, cls=writing(dict if fix.says("as it is at the time of the save") else lambda _: early))


@warning("checkpoint-differs", "stored as module.")
def own_save_writes_a_wrappers_keys(guard, fix):
    prefix = "" if fix.says("save trainer.model, and not trainer.model_wrapped") else "module."
    return saving(guard, llama(), cls=writing(lambda state: {prefix + key: one for key, one in state.items()}))


@warning("checkpoint-differs", "running statistics")
def batch_norm_under_an_adapter(guard, fix):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    lora = peft.LoraConfig(r=2, target_modules=["convolution"], **fix.settings(modules_to_save=["classifier"]))
    rows = [{"pixel_values": torch.randn(3, 16, 16), "labels": index % 2} for index in range(8)]
    model = get_peft_model(hf.ResNetForImageClassification(config), lora)
    return hf.Trainer(model, kit.arguments(**SAVING), train_dataset=rows, callbacks=[guard])


@healthy("checkpoint-differs")
def own_save_rounds_to_bfloat16(guard):
    return saving(guard, llama(), cls=writing(lambda state: {key: one.bfloat16() for key, one in state.items()}))


@healthy(noted=["checkpoint-differs"])
def own_save_writes_an_average(guard):
    model = llama()
    early = kit.weights(model)
    return saving(guard, model, cls=writing(lambda state: {key: (state[key] + early[key]) / 2 for key in state}))


@healthy(skipped=["checkpoint-differs"])
def own_save_puts_the_head_in_a_second_file(guard):
    def save_head(model, folder):
        torch.save(model.lm_head.state_dict(), f"{folder}/head.pt")

    return saving(guard, llama(), cls=writing(without_the_head, save_head))


@warning("new-weights-not-saved", "pooler.dense")
def pooler_that_a_masked_checkpoint_lacks(guard, fix):
    folder = saved(kit.bert(kit.tokenizer(), hf.BertForMaskedLM))
    model = hf.BertForSequenceClassification.from_pretrained(folder)
    lora = kit.lora(task_type="SEQ_CLS", target_modules=["query"], **fix.settings())
    return classifying(guard, get_peft_model(model, lora))
