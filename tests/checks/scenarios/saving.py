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
from tests.checks.scenarios import error, healthy, info, warning
from tests.checks.scenarios.checkpoints import saved

SAVING = {"save_strategy": "steps", "save_steps": 2}
BEFORE_STEP_ONE = ("config-not-saveable", "weights-not-saveable", "saved-keys-wrong", "trained-weights-not-saved")


def llama(**config):
    return kit.llama(kit.tokenizer(), **config)


def saving(guard, model, **settings):
    return kit.trainer(guard, model=model, **{**SAVING, **settings})


def classifying(guard, model):
    rows = [{"input_ids": row["input_ids"], "labels": i % 2} for i, row in enumerate(kit.chat_rows(kit.tokenizer()))]
    return saving(guard, model, rows=rows, collator=hf.DataCollatorWithPadding(kit.tokenizer()))


def sampling_without_do_sample():
    """transformers 4.41 refuses it only where warnings are shown, which they are not in these tests."""
    model = llama()
    model.generation_config.temperature = 0.7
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
def temperature_without_sampling(guard):
    return saving(guard, sampling_without_do_sample())


@error("config-not-saveable", "model.generation_config.length_penalty=", stack="mid")
def length_penalty_without_beams(guard):
    model = llama()
    model.generation_config.length_penalty = 2.0
    return saving(guard, model)


@warning("config-not-saveable", "a save would crash", stack="mid")
def bad_config_and_a_script_that_saves_later(guard, wants_the_model=False):
    trainer = kit.trainer(guard, model=sampling_without_do_sample())
    trainer.train()
    if wants_the_model:
        trainer.save_model()


@info("config-not-saveable", stack="mid")
def bad_config_and_no_save_in_sight(guard):
    return kit.trainer(guard, model=sampling_without_do_sample())


@healthy(noted=["config-not-saveable"], stack="mid")
def bad_generation_config_that_an_adapter_never_writes(guard):
    return saving(guard, get_peft_model(sampling_without_do_sample(), kit.lora()))


@error("config-not-saveable", "class_weights", "tolist")
def array_in_the_models_config(guard):
    model = llama()
    model.config.class_weights = np.ones(2)
    return saving(guard, model)


@error("config-not-saveable", "del model.config.max_length", stack="new")
def generation_setting_in_the_models_config(guard):
    model = llama()
    model.config.max_length = 64
    return saving(guard, model)


@error("config-not-saveable", "peft_config", "lora_alpha")
def numpy_number_in_the_adapters_config(guard):
    return saving(guard, get_peft_model(llama(), kit.lora(lora_alpha=np.int64(4))))


@error("config-not-saveable", "tokenizer.init_kwargs", "device")
def device_given_to_the_tokenizer(guard):
    tok = hf.PreTrainedTokenizerFast.from_pretrained(kit.tokenizer_folder(), device=torch.device("cpu"))
    return saving(guard, llama(), tok=tok)


@error("config-not-saveable", "pickle refuses its weigh")
def lambda_in_the_arguments(guard):
    trainer = saving(guard, llama())
    trainer.args.weigh = lambda row: 1.0
    return trainer


@error("config-not-saveable", "top level")
def arguments_of_a_local_class(guard):
    @dataclasses.dataclass
    class Arguments(hf.TrainingArguments):
        margin: float = 0.1

    tok = kit.tokenizer()
    rows, collator = kit.table(kit.chat_rows(tok)), hf.DataCollatorForSeq2Seq(tok)
    return hf.Trainer(llama(), kit.arguments(Arguments, **SAVING), collator, rows, callbacks=[guard])


@healthy("config-not-saveable")
def lambda_as_the_schedule(guard):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    return saving(guard, model, extra={"optimizers": (optimizer, scheduler)})


# Weights that safetensors refuses


@error("weights-not-saveable", "inner.lm_head.weight = inner.model.embed_tokens.weight")
def tied_model_inside_a_plain_module(guard):
    return saving(guard, Plain(llama(tie_word_embeddings=True)))


@error("weights-not-saveable", "_tied_weights_keys")
def layers_tied_by_hand(guard):
    model = llama()
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    return saving(guard, model)


@error("weights-not-saveable", "contiguous()")
def transposed_weight_in_a_plain_module(guard):
    model = llama()
    layer = model.model.layers[0].self_attn.q_proj
    layer.weight = torch.nn.Parameter(layer.weight.detach().T)
    return saving(guard, Plain(model))


@healthy("weights-not-saveable", "checkpoint-differs")
def untied_model_inside_a_plain_module(guard):
    return saving(guard, Plain(llama()))


@healthy(noted=["weights-not-saveable"])
def ties_that_the_script_saves_with_safetensors(guard):
    model = Plain(llama(tie_word_embeddings=True))
    kit.trainer(guard, model=model).train()
    safetensors.torch.save_model(model, "model.safetensors")


@healthy("checkpoint-differs", noted=["weights-not-saveable"], skipped=["trained-weights-not-saved"])
def ties_that_the_users_own_save_copies(guard):
    return saving(guard, Plain(llama(tie_word_embeddings=True)), cls=writing(dict))


# Keys


def without_tracing(trainer):
    with torch.compiler.set_stance("force_eager"):
        trainer.train()


@error("saved-keys-wrong", "_orig_mod", "torch_compile=True")
def adapter_on_a_compiled_base(guard):
    model = get_peft_model(torch.compile(llama(), backend="eager"), kit.lora())
    without_tracing(saving(guard, model, remove_unused_columns=False))


@error("saved-keys-wrong", "model._orig_mod.")
def compiled_decoder(guard):
    model = llama()
    model.model = torch.compile(model.model, backend="eager")
    without_tracing(saving(guard, model))


@warning("saved-keys-wrong", "without its weights", stack="mid")
def compiled_peft_model_given_to_the_trainer(guard):
    model = torch.compile(get_peft_model(llama(), kit.lora()), backend="eager")
    without_tracing(saving(guard, model, remove_unused_columns=False))


@error("saved-keys-wrong", "apply it once")
def adapter_added_twice(guard):
    return saving(guard, get_peft_model(get_peft_model(llama(), kit.lora()), kit.lora()), remove_unused_columns=False)


@healthy("saved-keys-wrong", "checkpoint-differs")
def decoder_compiled_in_place(guard):
    model = llama()
    model.model.compile(backend="eager")
    without_tracing(saving(guard, model))


# Weights that are left out


@warning("trained-weights-not-saved", "modules_to_save=['input_layernorm', 'post_attention_layernorm', 'norm']")
def norms_unfrozen_by_hand(guard):
    return saving(guard, with_unfrozen("norm"))


@warning("trained-weights-not-saved", "merge_and_unload")
def adapted_layer_unfrozen_by_hand(guard):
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
def unfrozen_norms_kept_by_a_merge(guard):
    model = with_unfrozen("norm")
    kit.trainer(guard, model=model).train()
    model.merge_and_unload().save_pretrained("merged")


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
def new_pooler_under_an_adapter(guard):
    return classifying(guard, deberta_with_adapter())


@healthy("new-weights-not-saved")
def new_pooler_in_modules_to_save(guard):
    return classifying(guard, deberta_with_adapter(modules_to_save=["pooler.dense"]))


# A model that its config does not describe


@warning("model-differs-from-config", "classifier.0.weight", "subclass")
def head_replaced_by_a_deeper_one(guard):
    model = kit.bert(kit.tokenizer())
    model.classifier = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    return classifying(guard, model)


@warning("model-differs-from-config", "num_hidden_layers = 1")
def layer_removed_by_hand(guard):
    model = kit.bert(kit.tokenizer())
    model.config.num_hidden_layers = 2
    return classifying(guard, model)


@warning("model-differs-from-config", "(512, 16)", "resize_token_embeddings")
def embeddings_replaced_by_larger_ones(guard):
    model = kit.bert(kit.tokenizer())
    model.set_input_embeddings(torch.nn.Embedding(512, 16))
    return classifying(guard, model)


@healthy("model-differs-from-config")
def head_replaced_by_one_like_it(guard):
    model = kit.bert(kit.tokenizer())
    model.classifier = torch.nn.Linear(16, 2)
    return classifying(guard, model)


# Merging


@warning("merge-changes-tied-weights", "model.embed_tokens as well as lm_head")
def adapter_on_a_tied_head(guard):
    return saving(guard, get_peft_model(llama(tie_word_embeddings=True), kit.lora(target_modules=["lm_head"])))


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
def own_save_forgets_the_head(guard):
    return saving(guard, llama(), cls=writing(without_the_head))


@warning("checkpoint-differs", "from before training")
def own_save_writes_an_early_copy(guard):
    model = llama()
    early = kit.weights(model)
    return saving(guard, model, cls=writing(lambda state: early))


@warning("checkpoint-differs", "stored as module.")
def own_save_writes_a_wrappers_keys(guard):
    return saving(guard, llama(), cls=writing(lambda state: {f"module.{key}": one for key, one in state.items()}))


@warning("checkpoint-differs", "running statistics")
def batch_norm_under_an_adapter(guard):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    lora = peft.LoraConfig(r=2, target_modules=["convolution"], modules_to_save=["classifier"])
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
def pooler_that_a_masked_checkpoint_lacks(guard):
    folder = saved(kit.bert(kit.tokenizer(), hf.BertForMaskedLM))
    model = hf.BertForSequenceClassification.from_pretrained(folder)
    return classifying(guard, get_peft_model(model, kit.lora(task_type="SEQ_CLS", target_modules=["query"])))
