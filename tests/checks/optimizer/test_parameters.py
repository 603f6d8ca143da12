import accelerate
import torch
import transformers as hf
from peft import PeftModel, get_peft_model

from tests import kit
from tests.checks.scenarios import error, healthy, warning
from tests.kit import facts, llama, lora, sft, tokenizer, trainer
from trainguard import GuardedTrainer, audit

TOK = tokenizer()


def classifier(guard, model):
    rows = [{**TOK(q), "label": index % 2} for index, (q, _, _) in enumerate(facts())]
    return trainer(guard, rows, model=model, collator=hf.DataCollatorWithPadding(TOK))


def with_optimizer(guard, model, parameters):
    return trainer(guard, model=model, extra={"optimizers": (torch.optim.AdamW(parameters, lr=1e-3), None)})


def mapped(guard, device_map, processes):
    built = trainer(guard)
    built.model.hf_device_map = device_map
    # One process stands in for several: only the count is read.
    built.args.__class__ = type("Arguments", (hf.TrainingArguments,), {"world_size": processes})
    return audit(built)


@error("nothing-trainable", "requires_grad_(True)", stack="mid")
def frozen_model_in_sft(guard, fix):
    model = llama(TOK).requires_grad_(False)
    if fix.says("call requires_grad_(True) on the part to train"):
        model.lm_head.requires_grad_(True)
    return sft(guard, model=model)


@error("nothing-trainable", "is_trainable=True")
def adapter_loaded_for_inference(guard, fix):
    get_peft_model(llama(TOK), lora()).save_pretrained("adapter")
    names = {"PeftModel": PeftModel, "model": llama(TOK), "path": "adapter"}
    model = fix.value("PeftModel.from_pretrained(", PeftModel.from_pretrained(llama(TOK), "adapter"), **names)
    return trainer(guard, model=model)


@error("optimizer-misses-weights", "none of the trainable")
def optimizer_made_before_the_adapter(guard, fix):
    base = llama(TOK)
    early = list(base.parameters())
    model = get_peft_model(base, lora())
    return with_optimizer(guard, model, model.parameters() if fix.says("create the optimizer last") else early)


@warning("optimizer-misses-weights", "lm_head.weight")
def optimizer_without_the_head(guard, fix):
    model = llama(TOK)
    if fix.says("freeze any weight that is left out on purpose"):
        model.lm_head.requires_grad_(False)
    return with_optimizer(guard, model, model.model.parameters())


@healthy("weights-not-updated", noted=["optimizer-misses-weights"])
def rates_by_layer_leave_out_an_unused_pooler(guard):
    model = llama(TOK)
    groups = [{"params": list(model.model.parameters()), "lr": 5e-4}, {"params": list(model.lm_head.parameters())}]
    model.pooler = torch.nn.Linear(16, 16)
    return trainer(guard, model=model, extra={"optimizers": (torch.optim.AdamW(groups, lr=1e-3), None)}, max_steps=5)


@healthy("optimizer-misses-weights", "learning-rate-zero")
def own_optimizer_with_one_idle_group(guard):
    model = llama(TOK)
    return with_optimizer(
        guard, model, [{"params": model.model.parameters()}, {"params": model.lm_head.parameters(), "lr": 0.0}]
    )


@warning("head-frozen", "modules_to_save=['classifier']")
def lora_with_no_task_type(guard, fix):
    adapter = lora(task_type=None, target_modules=["query"], **fix.settings())
    return classifier(guard, get_peft_model(kit.bert(TOK), adapter))


@healthy("head-frozen")
def lora_under_a_head_that_was_trained_before(guard):
    kit.bert(TOK).save_pretrained("tuned")
    model = hf.BertForSequenceClassification.from_pretrained("tuned")
    return classifier(guard, get_peft_model(model, lora(task_type=None, target_modules=["query"])))


@healthy("head-frozen")
def head_trained_first_and_then_frozen(guard):
    model = kit.bert(TOK)
    model.bert.requires_grad_(False)
    classifier(None, model).train()
    model.requires_grad_(True).classifier.requires_grad_(False)
    return classifier(guard, model)


@warning("head-frozen", "classifier")
def own_linear_head_frozen(guard):
    model = kit.bert(TOK)
    model.classifier = torch.nn.Linear(16, 2).requires_grad_(False)
    return classifier(guard, model)


@healthy("head-frozen", "nothing-trainable")
def frozen_backbone(guard):
    model = kit.bert(TOK)
    model.bert.requires_grad_(False)
    return classifier(guard, model)


@warning("weights-get-no-gradient", "model.layers.0")
def body_detached_from_the_loss(guard, fix):
    model = llama(TOK)
    if not fix.says("with no detach()"):
        model.model.norm.register_forward_pre_hook(lambda _, inputs: (inputs[0].detach(),))
    return trainer(guard, model=model)


@error("weights-on-meta", "device_map=None")
def weights_offloaded_to_meta(guard, fix):
    built = trainer(guard)
    if not fix.says("with no offloading"):
        built.model.lm_head.to("meta")
    return built


@error("weights-on-meta")
def model_never_loaded(guard, fix):
    model = llama(TOK).to("meta")
    if fix.says("load the model with no offloading (device_map=None)"):
        llama(TOK).save_pretrained("model")
        model = hf.LlamaForCausalLM.from_pretrained("model", device_map=None)
    return trainer(guard, model=model, cls=GuardedTrainer)


@error("model-split-under-ddp", "local_process_index")
def device_map_over_two_gpus_with_two_processes(guard, fix):
    device_map = fix.value('{"": ', {"model": 0, "lm_head": 1}, accelerate=accelerate)
    return mapped(guard, device_map, processes=2)


@healthy("model-split-under-ddp", "weights-on-meta")
def device_map_over_two_gpus_with_one_process(guard):
    return mapped(guard, {"model": 0, "lm_head": 1}, processes=1)


@warning("bf16-updates-lost", "dtype=torch.float32")
def bfloat16_at_a_tiny_rate(guard, fix):
    is_mixed = fix.says("dtype=torch.float32 and set bf16=True")
    return trainer(guard, model=llama(TOK) if is_mixed else llama(TOK).bfloat16(), learning_rate=5e-7, bf16=is_mixed)


@healthy(noted=["bf16-updates-lost"])
def bfloat16_at_a_usual_rate(guard):
    return trainer(guard, model=llama(TOK).bfloat16(), learning_rate=2e-5)


@error("fp16-weights", "no .half()")
def float16_under_adam(guard, fix):
    is_mixed = fix.says("no .half()) and set fp16=True or bf16=True")
    return trainer(guard, model=llama(TOK) if is_mixed else llama(TOK).half(), optim="adamw_torch", bf16=is_mixed)


def scaled(made):
    """fp16=True makes no loss scaler on a CPU."""
    made.accelerator.scaler = torch.amp.GradScaler("cpu")
    return made


@error("loss-scaler-on-bf16-weights", "bf16=True")
def loss_scaler_on_a_bfloat16_model(guard, fix):
    made = trainer(guard, model=llama(TOK).bfloat16(), **fix.settings())
    return made if fix else scaled(made)


@healthy("loss-scaler-on-bf16-weights")
def loss_scaler_with_frozen_bfloat16_weights(guard):
    model = llama(TOK)
    model.unused = torch.nn.Linear(2, 2).bfloat16().requires_grad_(False)
    return scaled(trainer(guard, model=model))


@error("non-finite-loss", "65,504 in model.layers.0.mlp.down_proj (Linear)", "bf16=True")
def activations_overflow_float16(guard, fix):
    model = llama(TOK)
    for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj):
        layer.weight.data *= 3e4
    if not fix:  # fp16=True does not cast on a CPU
        model.forward = torch.autocast("cpu", torch.float16)(model.forward)
    return trainer(guard, model=model, **fix.settings())


@healthy("fp16-weights")
def float16_under_sgd(guard):
    return trainer(guard, model=llama(TOK).half(), optim="sgd")


@healthy("weights-get-no-gradient")
def layers_dropped_at_random(guard):
    sizes = {
        "hidden_size": 16,
        "ffn_dim": 16,
        "word_embed_proj_dim": 16,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
    }
    return trainer(
        guard, model=hf.OPTForCausalLM(hf.OPTConfig(vocab_size=len(TOK), pad_token_id=0, layerdrop=0.8, **sizes))
    )


@healthy("bf16-updates-lost")
def bfloat16_at_a_rate_that_shows(guard):
    return trainer(guard, model=llama(TOK).bfloat16(), learning_rate=2e-4)


@warning("weight-decay-erases-weights", "weight_decay=0.01")
def weight_decay_given_as_a_number_of_steps(guard, fix):
    return trainer(guard, **fix.settings(weight_decay=500))


@healthy("weight-decay-erases-weights")
def strong_weight_decay_as_in_grokking(guard):
    return trainer(guard, weight_decay=3.0)


@warning("weights-get-no-gradient", "no_grad")
def adapter_inside_a_module_that_runs_it_under_no_grad(guard, fix):
    class Probe(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = get_peft_model(llama(TOK, hf.LlamaModel), lora(task_type=None))
            self.head = torch.nn.Linear(16, 2)

        def forward(self, input_ids, attention_mask, labels):
            with torch.set_grad_enabled(fix.says("no detach() or no_grad")):
                features = self.body(input_ids, attention_mask).last_hidden_state.mean(dim=1)
            return {"loss": torch.nn.functional.cross_entropy(self.head(features), labels)}

    return classifier(guard, Probe())


@healthy("bf16-updates-lost")
def bfloat16_adapter_at_a_tiny_rate(guard):
    """As in QLoRA. B starts at 0 and moves, though its rows are far shorter than A's."""
    model = get_peft_model(llama(TOK, hidden_size=64), lora()).bfloat16()
    return trainer(guard, model=model, learning_rate=1e-6)
