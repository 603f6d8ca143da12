"""What is known of a call to generate()."""

from dataclasses import dataclass

from trainguard.core.facts.base import Facts
from trainguard.core.facts.model import ModelFacts


@dataclass(frozen=True, kw_only=True, eq=False)
class PromptFacts(Facts, when="generate"):
    """The arguments of generate(). A shape is None where that argument was not given."""

    model: ModelFacts
    ids_shape: tuple[int, ...] | None = None
    embeds_shape: tuple[int, ...] | None = None
    mask_shape: tuple[int, ...] | None = None
    id_range: tuple[int, int] | None = None
    embedding_width: int | None = None
    has_cache: bool = False
    # Positions that the decoder's prompt takes, and the most tokens that may follow it.
    prompt_positions: int = 0
    max_new_tokens: int | None = None
    min_new_tokens: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class DecodingFacts(Facts, when="generate"):
    """The inputs of one forward pass inside generate(). `step` counts from 0."""

    model: ModelFacts
    step: int
    ids_length: int | None
    embeds_length: int | None
    # The length of the prompt, where it was given as embeddings.
    prompt_embeds_length: int | None = None
    positions: int = 0
    # Whether `positions` follows from the number of passes alone, and was not read from the inputs.
    positions_are_counted: bool = True


@dataclass(frozen=True, kw_only=True, eq=False)
class LogitFacts(Facts, when="generate"):
    """The scores that the sampler is about to get."""

    step: int
    bad_rows: tuple[int, ...]
    dtype: str


def decoder_positions(model: ModelFacts) -> int | None:
    """How many positions generation can use, where they are learned."""
    return model.decoder_position_limit or model.position_limit
