"""What is known of rows whose columns are texts, which a loss compares by their position."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from trainguard.core.facts.base import Array, Facts


class Comparison(Enum):
    """What a loss does with a row's texts."""

    RANKING = "an anchor, its positive and any negatives; the other rows of the batch are negatives too"
    TRIPLET = "an anchor, its positive and a negative"
    LABELLED_PAIR = "two texts, and a score or class for them"
    GROUPS = "one text and its class; the other rows of the batch are its positives and negatives"


@dataclass(frozen=True)
class TextLoss:
    """What a known loss needs of a row."""

    name: str
    comparison: Comparison
    # The scores that it can reach, and whether it reads only the two ends.
    score_range: tuple[float, float] | None = None
    is_binary: bool = False
    classes: int | None = None
    # Whether a score counts only against the other scores of its batch.
    ranks_scores: bool = False
    # Whether it leaves out the negatives that are as near as the positive.
    drops_false_negatives: bool = False
    # Whether it takes negatives from the batches of other devices too.
    gathers: bool = False

    @property
    def needs_label(self) -> bool:
        return self.comparison in (Comparison.LABELLED_PAIR, Comparison.GROUPS)

    @property
    def texts(self) -> int:
        """How many texts it needs. Only a ranking loss reads more."""
        return {Comparison.TRIPLET: 3, Comparison.GROUPS: 1}.get(self.comparison, 2)


@dataclass(frozen=True, kw_only=True, eq=False)
class TextColumnFacts(Facts, when="setup first_rows"):
    """The columns that reach a known loss as inputs, in their order, and the label beside them."""

    loss: TextLoss
    columns: tuple[str, ...]
    # The user's numbers of the rows whose texts were read.
    numbers: Array
    # For each column of strings, a number for each of those rows. Equal texts have equal numbers.
    hashes: Mapping[str, Array]
    # Takes a position among those rows, and a column.
    read_text: Callable[[int, str], str]
    number_columns: tuple[str, ...] = ()
    label_column: str = ""
    # The names under which a label is looked for.
    label_names: tuple[str, ...] = ()
    # One number for every row, in the dataset's order, with NaN for none. None for a label of any other form.
    labels: Array | None = None
    batch_size: int = 1
    # Whether the rows of a batch are drawn at random, with no regard to their texts.
    draws_at_random: bool = True
    # The prompt and the route that set a column's texts apart from the same texts in another.
    views: Mapping[str, object] = field(default_factory=dict)
    has_dropout: bool = False

    def __len__(self) -> int:
        return len(self.numbers)
