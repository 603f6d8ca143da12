"""Inputs and steps of generate()."""

from trainguard.checks.generation.facts import DecodingFacts, LogitFacts, PromptFacts, decoder_positions
from trainguard.core.limits import past_the_table, size_of_input_table
from trainguard.core.needs import INPUT_EMBEDDINGS
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import info_if, listed
from trainguard.findings import Edit, Severity

_CACHE_FIX = (
    "in prepare_inputs_for_generation, read the cache from the argument `cache`, or else from `past_key_values`; "
    "pass inputs_embeds when the cache is None or empty (get_seq_length() == 0), and after that the new input_ids; "
    "or use the transformers version that the model code was written for"
)


@check("prompt-empty", Severity.ERROR, explains=["prompt-mask-mismatch"])
def prompt_empty(prompt: PromptFacts) -> Problem | None:
    """generate() was given a prompt with no tokens, or a batch with no rows."""
    name, shape = ("inputs_embeds", prompt.embeds_shape) if prompt.embeds_shape else ("input_ids", prompt.ids_shape)
    if shape is None or 0 not in shape:
        return None
    return Problem(
        f"generate() got an empty prompt: {name} has shape {list(shape)}",
        "the text was empty, or was sliced or truncated to nothing",
        "give at least one token, such as the BOS token",
    )


@check("prompt-embeddings-wrong-width", Severity.ERROR)
def prompt_embeddings_wrong_width(prompt: PromptFacts) -> Problem | None:
    """`inputs_embeds` is not of shape (batch, length, the model's embedding width)."""
    shape, width = prompt.embeds_shape, prompt.embedding_width
    if shape is None or width is None:
        raise NotApplicable
    if len(shape) == 3 and shape[-1] == width:
        return None
    return Problem(
        f"inputs_embeds has shape {list(shape)}, and the model needs [batch, length, {width}]",
        "the embeddings come from another model or projector" if len(shape) == 3 else "a dimension is missing or extra",
        f"project them to width {width}" if len(shape) == 3 else "reshape them; one prompt needs .unsqueeze(0)",
        severity=info_if(prompt.model.custom_inputs),
    )


@check("prompt-mask-mismatch", Severity.ERROR)
def prompt_mask_mismatch(prompt: PromptFacts) -> Problem | None:
    """The attention mask has another length than the prompt.

    With a cache it may be longer, and is not judged.
    """
    shape, mask = prompt.embeds_shape or prompt.ids_shape, prompt.mask_shape
    if shape is None or mask is None or len(mask) != 2 or prompt.has_cache:
        raise NotApplicable
    if mask == shape[:2] or (prompt.embeds_shape is not None and len(shape) != 3):
        return None
    return Problem(
        f"attention_mask has shape {list(mask)}, and the prompt {list(shape[:2])}",
        "the prompt was extended or cut after its mask was made",
        f"pass a mask of shape {list(shape[:2])}",
        severity=info_if(prompt.model.custom_inputs),
    )


@check("prompt-id-out-of-range", Severity.ERROR, needs=[INPUT_EMBEDDINGS], explains=["lookup-out-of-range"])
def prompt_id_out_of_range(prompt: PromptFacts) -> Problem | None:
    """A prompt holds an id with no row in the embedding table."""
    if prompt.id_range is None:
        raise NotApplicable
    size, (low, high), model = size_of_input_table(prompt.model), prompt.id_range, prompt.model
    too_high = high >= size and high not in model.placeholder_ids
    if not too_high and (low >= 0 or model.is_multimodal):
        return None
    token = high if too_high else low
    return Problem(
        f"token id {token} is outside the embedding table of {size:,} rows",
        *past_the_table(token, size, None),
        severity=info_if(model.custom_inputs),
    )


@check("generation-too-long", Severity.ERROR, assumes_library=True)
def generation_too_long(prompt: PromptFacts) -> Problem | None:
    """The prompt plus `max_new_tokens` is longer than the model's learned positions.

    The last new token is never fed back, and needs no position. It is info while the prompt and `min_new_tokens` fit,
    since generation may stop in time; `generation-past-positions` stops the step that does not.
    """
    model, limit = prompt.model, decoder_positions(prompt.model)
    if limit is None:
        raise NotApplicable
    source = (prompt.embeds_shape or prompt.ids_shape or (0, 0))[1:2]
    if model.decoder_position_limit and model.position_limit and source and source[0] > model.position_limit:
        message = f"the input has {source[0]:,} tokens, and the encoder has only {model.position_limit:,} positions"
        edit, cause = Edit("max_length", model.position_limit), "its positions are a learned table"
        fix = f"tokenize the input with truncation=True and {edit}"
        return Problem(message, cause, fix, severity=info_if(model.custom_inputs), edits=[edit])
    room = limit - prompt.prompt_positions + 1
    may_fit = max(prompt.min_new_tokens, 1) <= room
    if (prompt.max_new_tokens or 1) <= room:
        return None
    return Problem(
        f"a prompt of {prompt.prompt_positions:,} tokens plus max_new_tokens={prompt.max_new_tokens} "
        f"does not fit the model's {limit:,} positions",
        f"{model.name} looks positions up in a learned table, and generation would index past its end",
        f"set max_new_tokens={room}, or shorten the prompt"
        if room > 0
        else f"shorten the prompt to under {limit} tokens",
        severity=Severity.INFO if may_fit or model.custom_inputs else None,
        edits=[Edit("max_new_tokens", room)] if room > 0 else [],
    )


@check("generation-past-positions", Severity.ERROR, explains=["generation-too-long", "lookup-out-of-range"])
def generation_past_positions(step: DecodingFacts) -> Problem | None:
    """The next step of generation would index past the learned position table.

    It is read from the position ids of the pass, or else confirmed at the lookup itself, since some generation makes
    extra passes or starts again from position 0.
    """
    limit = decoder_positions(step.model)
    if limit is None:
        raise NotApplicable
    if step.positions <= limit:
        return None
    return Problem(
        f"generation reached position {step.positions:,}, and the model has only {limit:,} positions",
        f"{step.model.name} looks positions up in a learned table",
        f"allow at most {step.step} new tokens (max_new_tokens, max_completion_length), or shorten the prompts",
        severity=Severity.INFO if step.positions_are_counted or step.model.custom_inputs else None,
    )


@check("generation-input-empty", Severity.ERROR, explains=["prompt-embeddings-dropped"])
def generation_input_empty(step: DecodingFacts) -> Problem | None:
    """A forward pass inside generate() is about to get an input of length 0.

    Unguarded, that is "The size of tensor a (0) must match the size of tensor b". With `inputs_embeds`, generate()
    makes placeholder ids of length 0 and an empty cache; model code that tests `past_key_values is None` sends the ids.
    """
    if (step.ids_length if step.embeds_length is None else step.embeds_length) != 0:
        return None
    cause = "prepare_inputs_for_generation sliced off every token, taking the cache for as long as the input"
    fix = (
        "in prepare_inputs_for_generation keep at least the last token; "
        "a cache that is passed in must be shorter than the prompt"
    )
    if step.prompt_embeds_length and step.step == 0:
        cause = (
            f"prepare_inputs_for_generation dropped the {step.prompt_embeds_length:,} prompt embeddings and sent the "
            "placeholder ids: it tests `past_key_values is None`, but generate() starts with an empty cache"
        )
        fix = _CACHE_FIX
    return Problem(f"step {step.step + 1} of generation has an input of length 0", cause, fix)


@check("prompt-embeddings-dropped", Severity.ERROR)
def prompt_embeddings_dropped(step: DecodingFacts) -> Problem | None:
    """generate() was given `inputs_embeds`, and the first forward pass does not get them."""
    if not step.prompt_embeds_length:
        raise NotApplicable
    if step.step or step.embeds_length is not None:
        return None
    cause = "prepare_inputs_for_generation sent input_ids in their place on the first step"
    return Problem("the prompt embeddings never reach the model", cause, _CACHE_FIX)


@check("prompt-embeddings-repeated", Severity.ERROR)
def prompt_embeddings_repeated(step: DecodingFacts) -> Problem | None:
    """The prompt embeddings are sent again after the first step, so generated tokens never reach the model."""
    if not step.prompt_embeds_length:
        raise NotApplicable
    if not step.step or step.embeds_length != step.prompt_embeds_length or step.embeds_length == 1:
        return None
    return Problem(
        f"step {step.step + 1} of generation got the {step.embeds_length:,} prompt embeddings again, "
        "and not the new token",
        "prepare_inputs_for_generation takes every step for the first: it tests a cache argument that this "
        "transformers version passes under another name, or not at all",
        _CACHE_FIX,
    )


@check("non-finite-logits", Severity.ERROR)
def non_finite_logits(logits: LogitFacts) -> Problem | None:
    """The next token's scores hold NaN or +inf, or are all -inf.

    On CUDA the sampler then hits a device-side assert.
    """
    if not logits.bad_rows:
        return None
    half = logits.dtype == "float16"
    return Problem(
        f"the logits are not finite at step {logits.step + 1} of generation",
        "the activations overflow in float16" if half else "a weight or an input embedding is NaN or inf",
        "run the model in bfloat16 or float32" if half else "check the weights and inputs_embeds with torch.isfinite",
        evidence=f"sequence {listed(logits.bad_rows, 8)} of the batch",
    )
