import torch
import transformers as hf

from tests import kit
from tests.checks.scenarios import error, healthy
from trainguard import guard_generation

TOK = kit.tokenizer()
PROMPT = torch.arange(10, 22)[None]


def generate(model=None, **arguments):
    model = (model or kit.llama(TOK)).eval()
    with guard_generation(model) as check:
        model.generate(
            **{
                "max_new_tokens": 4,
                "min_new_tokens": arguments.get("max_new_tokens", 4),
                "do_sample": False,
                **arguments,
            }
        )
    return check.report


def with_inputs(choose, fix=None):
    """A model whose prepare_inputs_for_generation sends `choose(step, ids, embeddings)`."""

    class Remote(hf.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, inputs_embeds=None, **kwargs):
            if fix and fix.says("pass inputs_embeds when the cache is None or empty"):
                name = "cache" if "cache" in kwargs else "past_key_values"
                cache = hf.DynamicCache() if kwargs.get(name) is None else kwargs[name]
                is_empty = cache.get_seq_length() == 0
                inputs = {"inputs_embeds": inputs_embeds} if is_empty else {"input_ids": input_ids[:, -1:]}
                return {**inputs, name: cache, "use_cache": True}
            return choose(input_ids.shape[1], input_ids, inputs_embeds)

    return kit.llama(TOK, Remote)


def embeddings(width=16):
    return torch.ones(1, 12, width)


@error("prompt-empty", "[1, 0]")
def empty_prompt(guard, fix):
    return generate(input_ids=torch.tensor([[TOK.bos_token_id]]) if fix.says("the BOS token") else PROMPT[:, :0])


@error("prompt-embeddings-wrong-width", "width 16")
def embeddings_of_another_model(guard, fix):
    project = torch.nn.Linear(24, 16) if fix.says("project them to width 16") else torch.nn.Identity()
    return generate(inputs_embeds=project(embeddings(24)))


@error("prompt-mask-mismatch", "[1, 12]")
def mask_of_the_text_alone(guard, fix):
    length = 12 if fix.says("a mask of shape [1, 12]") else 5
    return generate(inputs_embeds=embeddings(), attention_mask=torch.ones(1, length, dtype=torch.long))


@error("prompt-id-out-of-range", "9999")
def id_past_the_table(guard, fix):
    model = kit.llama(TOK)
    if fix:
        fix.run("model.resize_token_embeddings(", model=model)
    return generate(model, inputs=torch.tensor([[5, 9999]]))


@error("generation-too-long", "max_new_tokens=5")
def one_token_too_many(guard, fix):
    return generate(kit.gpt2(TOK, n_positions=16), input_ids=PROMPT, **fix.settings(max_new_tokens=6))


@healthy(
    "generation-too-long",
    "generation-past-positions",
    "prompt-mask-mismatch",
    "prompt-id-out-of-range",
    "non-finite-logits",
)
def generation_that_just_fills_the_table(guard):
    return generate(
        kit.gpt2(TOK, n_positions=16), input_ids=PROMPT, attention_mask=torch.ones_like(PROMPT), max_new_tokens=5
    )


@error("generation-past-positions", "at most 5 new tokens", "generate() at step 2")
def a_callback_generates_past_the_table(guard, fix):
    most = 5 if fix.says("at most 5 new tokens") else 20

    class Sampler(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.generate(torch.full((1, 60), 9), max_new_tokens=most, suppress_tokens=[TOK.eos_token_id])

    built = kit.trainer(guard, model=kit.gpt2(TOK, n_positions=64))
    built.add_callback(Sampler())
    return built


@error("generation-input-empty", "prepare_inputs_for_generation", "12 prompt embeddings")
def placeholder_ids_sent_on_the_first_step(guard, fix):
    return generate(with_inputs(lambda step, ids, embeds: {"input_ids": ids}, fix), inputs_embeds=embeddings())


@error("prompt-embeddings-dropped", "prepare_inputs_for_generation")
def ids_sent_in_place_of_the_embeddings(guard, fix):
    model = with_inputs(lambda step, ids, embeds: {"input_ids": ids}, fix)
    return generate(model, input_ids=PROMPT, inputs_embeds=embeddings())


@error("prompt-embeddings-repeated", "step 2", "prepare_inputs_for_generation")
def embeddings_sent_on_every_step(guard, fix):
    model = with_inputs(lambda step, ids, embeds: {"inputs_embeds": embeddings()}, fix)
    return generate(model, inputs_embeds=embeddings())


@healthy(
    "prompt-empty",
    "prompt-embeddings-wrong-width",
    "generation-input-empty",
    "prompt-embeddings-dropped",
    "prompt-embeddings-repeated",
)
def embeddings_and_then_ids(guard):
    return generate(inputs_embeds=embeddings(), num_beams=2)


@error("non-finite-logits", "step 1")
def nan_before_the_sampler(guard):
    model = kit.llama(TOK)
    model.lm_head.weight.data[9] = torch.nan
    return generate(model, input_ids=PROMPT, do_sample=True)
