import re
from functools import cache
from pathlib import Path

import datasets
import pytest
import tokenizers
import transformers as hf
import trl
from hypothesis import given
from hypothesis import strategies as st

from tests import kit
from tests.kit import assistant, user
from trainguard import TrainGuardError, mask_responses

TOK = kit.tokenizer()
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
TAGGED = sorted(
    path.name
    for path in TEMPLATES.glob("*_training.jinja")
    if not path.name.startswith(("idefics", "llava", "smolvlm"))
)
CHATS = [
    [user("When?"), assistant("In 3 days.")],
    [user("When?"), assistant('"Soon", 船長.'), user("Sure?"), assistant("42")],
    [{"role": "system", "content": "Be brief."}, user("When?"), assistant("Soon."), user("Where?"), assistant("Oslo.")],
]


def trained(tok, text, **markers):
    (row,) = mask_responses([{"input_ids": kit.ids(tok, text)}], tok, **markers)
    return tok.decode([label for label in row["labels"] if label != -100])


def by_tags(tok, chat):
    encoded = tok.apply_chat_template(chat, return_dict=True, return_assistant_tokens_mask=True)
    return encoded["input_ids"], [
        token if kept else -100 for token, kept in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    ]


def for_template(source, tags_are_tokens=True):
    tok = kit.tokenizer(chat_template=source)
    if tags_are_tokens:
        tok.add_tokens(
            sorted(set(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", kit.render(tok, CHATS[1])))), special_tokens=True
        )
    return tok


def renders(tok, chat):
    try:
        return bool(kit.render(tok, chat))
    except Exception:
        return False


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.slow
def test_agrees_with_the_generation_tags_of_trls_templates(name, tags_are_tokens):
    tok = for_template((TEMPLATES / name).read_text(), tags_are_tokens)
    expected = [by_tags(tok, chat) for chat in CHATS if renders(tok, chat)]
    masked = mask_responses([{"input_ids": ids} for ids, _ in expected], tok)
    assert len(expected) >= 2 and [row["labels"] for row in masked] == [labels for _, labels in expected]


# With no tags, nothing tells these from GLM's templates, which train the same "</think>" that these mask.
@pytest.mark.parametrize("name", [name for name in TAGGED if not name.startswith("deepseekv4")])
@pytest.mark.slow
def test_agrees_with_them_when_the_tags_are_taken_out(name):
    source = (TEMPLATES / name).read_text()
    tok = for_template(source)
    ids, labels = by_tags(tok, CHATS[1])
    tok.chat_template = re.sub(
        r"(\{%[-+]?\s*)(end)?generation", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source
    )
    assert mask_responses([{"input_ids": ids}], tok)[0]["labels"] == labels


@pytest.mark.parametrize(
    "name",
    [name for name in ("qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe") if f"{name}_training.jinja" in TAGGED],
)
def test_tool_calls_are_trained_and_their_results_are_not(name):
    tok = for_template((TEMPLATES / f"{name}.jinja").read_text())
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}}],
    }
    chat = [user("When?"), call, {"role": "tool", "name": "tide", "content": "HIGH"}, assistant("At noon.")]
    text = trained(tok, kit.render(tok, chat))
    assert "Cork" in text and "At noon." in text and "HIGH" not in text and "When?" not in text


turn = st.text(st.characters(codec="utf-8", exclude_characters="<"), max_size=12)


@given(st.lists(st.tuples(turn, turn.map(lambda text: "x" + text)), min_size=1, max_size=3))
def test_any_text_gives_exactly_the_answers(turns):
    chat = [message for asked, answered in turns for message in (user(asked), assistant(answered))]
    assert trained(TOK, kit.render(TOK, chat)) == "".join(answered + "<|im_end|>\n" for _, answered in turns)


def test_a_marker_that_merges_with_its_neighbor_is_found():
    text = 'When?\nAnswer:"yes"<|im_end|>'
    assert kit.ids(TOK, "Answer:")[-1] not in kit.ids(TOK, text)
    assert trained(TOK, text, response_marker="Answer:") == ':"yes"<|im_end|>'


@cache
def sentencepiece_like():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    pieces = tokenizers.decoders
    backend.decoder = pieces.Sequence(
        [pieces.Replace("▁", " "), pieces.ByteFallback(), pieces.Fuse(), pieces.Strip(" ", 1, 0)]
    )
    learner = tokenizers.trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator(["When? Soon. Where? Oslo.\n"], learner)
    backend.add_special_tokens(
        [tokenizers.AddedToken(tag, rstrip=True) for tag in ("<|user|>", "<|assistant|>", "<|end|>")]
    )
    template = (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}{% "
        "if add_generation_prompt %}<|assistant|>\n{% endif %}"
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


def test_a_tokenizer_that_drops_the_line_break_after_its_tags():
    tok = sentencepiece_like()
    assert trained(tok, kit.render(tok, CHATS[2][1:])) == "Soon.<|end|> Oslo.<|end|>"


def test_plain_markers_with_several_turns():
    text = "Q: When?\nA: Soon.\nQ: Where?\nA: Oslo.<|im_end|>"
    assert (
        trained(kit.tokenizer(chat_template=None), text, response_marker="\nA:", instruction_marker="\nQ:")
        == " Soon. Oslo.<|im_end|>"
    )


@pytest.mark.parametrize(
    ("markers", "says"),
    [
        ({"response_marker": "<start_of_turn>model\n"}, 'set response_marker="<|im_start|>assistant\\n"'),
        ({"instruction_marker": "[INST]"}, 'set instruction_marker="<|im_start|>user\\n"'),
    ],
)
def test_a_marker_that_never_matches_is_refused_with_the_right_one(markers, says):
    with pytest.raises(TrainGuardError) as caught:
        mask_responses(kit.table(kit.chat_rows(TOK)), TOK, **markers)
    assert says in caught.value.findings[0].fix


def test_bad_input_is_refused():
    with pytest.raises(TrainGuardError, match="cannot be derived"):
        mask_responses(kit.chat_rows(TOK), kit.tokenizer(chat_template=None))
    with pytest.raises(ValueError, match="tokenize them first"):
        mask_responses(kit.table(kit.chats()), TOK)
    with pytest.raises(ValueError, match="marker's text"):
        mask_responses(kit.chat_rows(TOK), TOK, response_marker=[5, 6])


def test_every_kind_of_dataset_gives_the_same_labels_and_is_left_unchanged():
    rows = kit.chat_rows(TOK)
    wiped, labels = kit.table(kit.masked(rows)), [one["labels"] for one in rows]
    assert list(mask_responses(wiped, TOK)["labels"]) == labels
    assert list(mask_responses(wiped.select([5, 1]), TOK)["labels"]) == [labels[5], labels[1]]
    assert [one["labels"] for one in mask_responses(wiped.to_iterable_dataset(), TOK)] == labels
    assert (
        mask_responses(datasets.DatasetDict(train=wiped.with_format("torch")), TOK)["train"][0]["labels"].tolist()
        == labels[0]
    )
    assert wiped.to_list() == kit.masked(rows)


def test_padding_after_a_cut_answer_is_not_trained():
    cut = kit.chat_row(TOK, "When?", "Soon.", end="")
    padded = {"input_ids": [*cut["input_ids"], 0, 0], "attention_mask": [1] * len(cut["labels"]) + [0, 0]}
    assert mask_responses([padded], TOK)[0]["labels"] == [*cut["labels"], -100, -100]
