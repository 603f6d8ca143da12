"""What the guard relies on in a trainer, a model and a tokenizer, on every supported version.

Members that only some classes or versions have are not listed. They are read with getattr, or through `compat`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol


class Model(Protocol):
    """Any torch module."""

    training: bool

    def modules(self) -> Iterator[Any]: ...
    def named_modules(self) -> Iterator[tuple[str, Any]]: ...
    def children(self) -> Iterator[Any]: ...
    def named_children(self) -> Iterator[tuple[str, Any]]: ...
    def parameters(self) -> Iterator[Any]: ...
    def named_parameters(self) -> Iterator[tuple[str, Any]]: ...
    def zero_grad(self) -> None: ...
    def register_forward_pre_hook(self, hook: Callable[..., Any], *, with_kwargs: bool = False) -> Any: ...
    def register_forward_hook(self, hook: Callable[..., Any], *, with_kwargs: bool = False) -> Any: ...


class GenerativeModel(Model, Protocol):
    """A transformers model that has generate()."""

    config: Any
    generation_config: Any

    def get_input_embeddings(self) -> Any: ...


class Tokenizer(Protocol):
    """A transformers tokenizer. Only a fast one has a `backend_tokenizer`."""

    name_or_path: str
    vocab_size: int
    is_fast: bool
    backend_tokenizer: Any
    chat_template: Any
    init_kwargs: Mapping[str, Any]
    added_tokens_decoder: Mapping[int, Any]
    eos_token: str | None
    unk_token: str | None
    pad_token_id: int | None
    bos_token_id: int | None
    eos_token_id: int | None
    unk_token_id: int | None

    def __len__(self) -> int: ...
    def __call__(self, text: str | list[str], **options: Any) -> Mapping[str, Any]: ...
    def decode(self, ids: Sequence[int], **options: Any) -> str: ...
    def convert_ids_to_tokens(self, ids: int) -> str: ...
    def apply_chat_template(self, conversation: Any, **options: Any) -> Any: ...


class Trainer(Protocol):
    """A transformers Trainer, or any class that is built on it."""

    args: Any
    state: Any
    control: Any
    model: Model
    model_wrapped: Model
    accelerator: Any
    optimizer: Any
    lr_scheduler: Any
    callback_handler: Any
    train_dataset: Any
    eval_dataset: Any
    data_collator: Any
    compute_metrics: Any
    label_names: list[str]
    _signature_columns: list[str] | None

    def evaluate(self) -> Any: ...
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None: ...
    def _set_signature_columns_if_needed(self) -> None: ...
    def _get_output_dir(self, trial: Any) -> str: ...
    def _save_checkpoint(self, model: Model, trial: Any, **options: Any) -> None: ...


class OnlineTrainer(Trainer, Protocol):
    """A trainer that samples groups of completions and scores them, as GRPOTrainer does."""

    reward_funcs: Sequence[Any]
    reward_weights: Any
    num_generations: int
