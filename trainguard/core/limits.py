"""What to say about a limit: a maximum length, or the size of the input embeddings."""

from dataclasses import replace

from trainguard.core.excerpts import token_name
from trainguard.core.facts.model import ModelFacts, TokenizerFacts
from trainguard.core.facts.rows import DroppedFacts, FullLengths, RowFacts, Truncation
from trainguard.core.registry import Problem
from trainguard.findings import Edit

IN_THE_CONFIG = "it goes in the config, before the trainer is built"
# Some trainers add BOS and EOS after they truncate.
_ADDED_TOKENS = 2


def is_in_force(truncation: Truncation, longest: int) -> bool:
    """Whether the limit on record is what ended rows of this length."""
    return truncation.max_length is not None and abs(longest - truncation.max_length) <= _ADDED_TOKENS


def where_it_goes(truncation: Truncation) -> str:
    if truncation.is_collators:
        return "it goes in the collator, which truncates the rows"
    if truncation.max_length is None:
        return "it goes where the rows are tokenized or, under TRL, in the config before the trainer is built"
    return IN_THE_CONFIG


def with_higher_limit(
    problem: Problem, facts: RowFacts | DroppedFacts, full: FullLengths | None, cut_at: int | None, keeps: str
) -> Problem:
    """The problem with the fix for a limit that is too short. `cut_at` is where the rows end, if at one length."""
    truncation, positions = facts.truncation, facts.model.position_limit
    setting, where = truncation.setting, where_it_goes(truncation)
    if cut_at is not None and truncation.max_length is not None and not is_in_force(truncation, cut_at):
        on_record = f"{setting}={truncation.max_length}"
        if full is not None and _was_cut_by_the_trainer(facts, cut_at):
            why = f"{on_record} was set after the trainer was built, which does nothing: it keeps its first limit"
        else:
            why = f"{on_record} did not cut them: they came that short, or it was set after the trainer was built"
            where = f"it goes where the rows are tokenized, and {IN_THE_CONFIG.removeprefix('it goes ')}"
        problem = replace(problem, cause=f"{problem.cause}; {why}")
    limit = cut_at or truncation.max_length
    if limit and positions is not None and limit >= positions:
        fix = f"shorten or split these rows: the model has only {positions:,} positions, so {setting} cannot rise"
        return replace(problem, fix=fix)
    if full is None or (limit and full.longest <= limit):
        above = f" above {limit:,}" if limit else ""
        most = f", to at most the model's {positions:,} positions" if positions else ""
        return replace(problem, fix=f"raise {setting}{above}{most}; {where}; the rows' full length is not on record")
    edit = Edit(setting, min(full.longest, positions or full.longest), is_minimum=True)
    return replace(problem, fix=f"set {edit}, {_effect(full, facts.model, keeps)}; {where}", edits=[edit])


def _effect(full: FullLengths, model: ModelFacts, keeps: str) -> str:
    if model.position_limit is not None and full.longest > model.position_limit:
        return f"which is all the model's positions, and shorten or split the longer rows (up to {full.longest:,})"
    effect = f"which keeps {keeps}" + (f" in the {full.sampled:,} rows measured" if full.sampled else "")
    if model.context_length is not None and full.longest > model.context_length:
        return f"{effect}, but is past the {model.context_length:,} positions in the model's config"
    return effect


def _was_cut_by_the_trainer(facts: RowFacts | DroppedFacts, cut_at: int) -> bool:
    """TRL stores no attention_mask beside the ids that it makes, and a user's call of the tokenizer does."""
    cells = facts.read_cells(0)
    return "attention_mask" not in cells and len(cells.get("input_ids", ())) <= cut_at


def past_the_table(token: int, size: int, tokenizer: TokenizerFacts | None) -> tuple[str, str]:
    """The cause and the fix for an id that a table of this size does not hold."""
    if token < 0:
        return "a negative value, such as the -100 of labels, was put in input_ids", "pad input_ids with the pad token"
    if tokenizer is None:
        return (
            "tokens were added without a resize, or the tokenizer is another model's",
            f"use the model's own tokenizer, or call model.resize_token_embeddings({token + 1}) or more",
        )
    if token >= tokenizer.size:
        return (
            f"the tokenizer's vocabulary has only {tokenizer.size:,} tokens too, so these ids come from another",
            "tokenize the data again with this model's tokenizer",
        )
    if tokenizer.base_size > size:
        return (
            f"the tokenizer is another model's: its vocabulary has {tokenizer.base_size:,} tokens, "
            f"and the model's {size:,}",
            "load the tokenizer from the same checkpoint as the model",
        )
    role = "the pad token " if token == tokenizer.pad_id else ""
    return (
        f"{role}{token_name(tokenizer, token)} was added to the tokenizer, and the model was not resized",
        f"call model.resize_token_embeddings({tokenizer.size}), which is len(tokenizer), before building the trainer",
    )


def size_of_input_table(model: ModelFacts) -> int:
    """For a check that needs `INPUT_EMBEDDINGS`."""
    assert model.input_size is not None
    return model.input_size
