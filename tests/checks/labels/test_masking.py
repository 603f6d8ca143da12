import json
from pathlib import Path

import torch
import transformers as hf

import trainguard
from tests import kit
from tests.checks.scenarios import error, healthy, info, warning
from tests.kit import FILLER, assistant, chat_row, chat_rows, facts, ids, masked, row, sft, tokenizer, trainer, user

TOK = tokenizer()
FIX = 'response_marker="<|im_start|>assistant\\n"'


def plain_rows():
    return [row(ids(TOK, question), ids(TOK, f" {answer}<|im_end|>")) for question, answer, _ in facts()]


def after(marker, tokens):
    sought = ids(TOK, marker)
    start = next(
        (at + len(sought) for at in range(len(tokens)) if tokens[at : at + len(sought)] == sought), len(tokens)
    )
    return [-100] * start + tokens[start:]


def two_turn_rows(is_trained):
    rows = []
    for question, answer, other in facts():
        parts = ["<|im_start|>user\n" + question + "<|im_end|>\n" + kit.MARKER, answer + "<|im_end|>"]
        parts += ["\n<|im_start|>user\nAre you sure of that?<|im_end|>\n" + kit.MARKER, other + "<|im_end|>"]
        tokens = [(token, is_trained[index]) for index, part in enumerate(parts) for token in ids(TOK, part)]
        rows.append(
            {"input_ids": [token for token, _ in tokens], "labels": [token if kept else -100 for token, kept in tokens]}
        )
    return rows


def unless_labeled(fix, faulty, rows):
    """`faulty`, until the answers of these rows are put in their labels."""
    return rows if fix.says("keep each answer's token ids in labels") else faulty


def trained_words(rows):
    return [TOK.decode([label for label in one["labels"] if label >= 0]).replace("\n", "") for one in rows]


def remasked(fix, rows, expected=None):
    """The rows, and in the second run what the printed call makes of them. It must train just the answers."""
    rows = fix.dataset("trainguard.mask_responses(", rows, changes=["labels"], tokenizer=TOK)
    assert not fix or trained_words(rows) == trained_words(expected or chat_rows(TOK))
    return rows


def collator_or(fix, faulty):
    return fix.value("DataCollatorForSeq2Seq(", faulty, tokenizer=TOK)


def audit_file(rows, **options):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return trainguard.audit_data("rows.jsonl", TOK, **options)


def long_prompts(share):
    return [
        {"prompt": [user(FILLER * (index % 4 < share * 4) + q)], "completion": [assistant(a)]}
        for index, (q, a, _) in enumerate(facts(32))
    ]


@error("no-supervised-tokens", "all 24 rows", "-100")
def all_masked_with_no_clue(guard, fix):
    return trainer(guard, unless_labeled(fix, masked(plain_rows()), plain_rows()))


@error("no-supervised-tokens", "position 0")
def only_the_first_label_is_kept(guard, fix):
    rows = chat_rows(TOK) if fix.says("a label after position 0") else masked(chat_rows(TOK))
    return trainer(guard, [{**one, "labels": one["input_ids"][:1] + one["labels"][1:]} for one in rows])


@warning("no-supervised-tokens", "6 of 24 rows", "row 0, row 4, row 8")
def a_quarter_masked(guard, fix):
    rows = [masked([one])[0] if index % 4 == 0 else one for index, one in enumerate(plain_rows())]
    return trainer(guard, unless_labeled(fix, rows, plain_rows()))


@warning("no-supervised-tokens", "eval_dataset", "eval_loss is NaN")
def eval_set_masked(guard, fix):
    rows = [row(ids(TOK, q), ids(TOK, a + "<|im_end|>")) for q, a, _ in facts(6, seed=1)]
    return trainer(guard, held_out=unless_labeled(fix, masked(rows), rows), eval_strategy="steps", eval_steps=2)


@warning("answer-missing", "12 of 24", "trainguard clean")
def raw_chats_with_no_answer(guard, fix):
    turns = 2 if fix.says("add the answers") else 1
    rows = kit.chats()
    return audit_file([*rows[:12], *({"messages": one["messages"][:turns]} for one in rows[12:])])


@warning("response-marker-not-found", "12 of 24 rows", '"Response:"')
def raw_text_with_two_markers(guard, fix):
    markers = ["Answer:", "Answer:" if fix.says("every row with the same marker") else "Response:"]
    rows = [{"text": f"{q}\n{markers[index % 2]} {a}"} for index, (q, a, _) in enumerate(facts())]
    return audit_file(rows, response_marker="Answer:")


@healthy("non-finite-loss", noted=["response-marker-not-found"])
def one_masked_row_in_a_batch_of_its_own(guard):
    rows = chat_rows(TOK, 12)
    return trainer(guard, [*rows[1:], *masked(rows[:1])], per_device_train_batch_size=1, max_steps=12)


@healthy("model-sees-ahead", noted=["no-supervised-tokens"])
def masked_lm_on_short_rows(guard):
    collator, model = hf.DataCollatorForLanguageModeling(TOK), kit.bert(TOK, hf.BertForMaskedLM)
    return trainer(
        guard,
        [TOK(q) for q, _, _ in facts()],
        model=model,
        collator=collator,
        per_device_train_batch_size=1,
        max_steps=16,
    )


@error("response-marker-not-found", FIX, "It docks")
def marker_of_another_template(guard, fix):
    rows = [{**one, "labels": after("<start_of_turn>model\n", one["input_ids"])} for one in chat_rows(TOK)]
    return trainer(guard, remasked(fix, rows))


@error("response-marker-not-found", FIX, "sample")
def marker_of_another_template_in_a_stream(guard, fix):
    return trainer(guard, remasked(fix, kit.stream(masked(chat_rows(TOK)))), max_steps=6)


@error("response-marker-not-found", FIX)
def marker_of_another_template_in_a_custom_collator(guard, fix):
    pad = hf.DataCollatorForSeq2Seq(TOK)

    def collate(rows):
        return pad([{**one, "labels": after("[/INST]", one["input_ids"])} for one in rows])

    rows = [{"input_ids": one["input_ids"]} for one in chat_rows(TOK)]
    return trainer(guard, remasked(fix, rows), collator=collator_or(fix, collate))


@error("response-marker-not-found", FIX, stack="mid")
def pre_tokenized_rows_with_no_label_in_sft(guard, fix):
    return sft(guard, remasked(fix, masked(chat_rows(TOK))))


@warning("response-marker-not-found", "other tokens in context", "12 of 24")
def marker_merges_with_the_answer(guard, fix):
    texts = [
        f'{q}\nAnswer:"{a}"<|im_end|>' if index % 2 else f"{q}\nAnswer: {a}<|im_end|>"
        for index, (q, a, _) in enumerate(facts())
    ]
    rows = [{"input_ids": ids(TOK, text), "labels": after("Answer:", ids(TOK, text))} for text in texts]
    return trainer(guard, fix.dataset("trainguard.mask_responses(", rows, changes=["labels"], tokenizer=TOK))


@error("answers-truncated-away", "max_length=8", "the answers start at token", stack="mid")
def max_length_ends_inside_every_prompt(guard, fix):
    return sft(guard, long_prompts(0), **fix.settings(max_length=8))


@error("answers-truncated-away", "token 40", "above 40")
def the_users_own_code_truncates(guard, fix):
    limit = 256 if fix.says("raise max_length above 40") else 40
    rows = [chat_row(TOK, FILLER + q, a) for q, a, _ in facts()]
    return trainer(guard, [{name: values[:limit] for name, values in one.items()} for one in rows])


@error("answers-truncated-away", f"set max_length={max(len(one['labels']) for one in chat_rows(TOK))},")
def the_collator_truncates(guard, fix):
    pad, limit = hf.DataCollatorForSeq2Seq(TOK), fix.settings(max_length=9)["max_length"]
    return trainer(
        guard, collator=lambda rows: pad([{name: values[:limit] for name, values in one.items()} for one in rows])
    )


@healthy("answers-truncated-away", "mask-inverted", "answers-identical", "answers-empty", "rows-identical")
def long_shared_prompts_with_one_word_answers(guard):
    return trainer(
        guard, [chat_row(TOK, FILLER + q, "yes" if index % 6 else "no") for index, (q, _, _) in enumerate(facts())]
    )


@error("assistant-mask-empty", "{% generation %}")
def assistant_mask_of_zeros(guard, fix):
    rows = [{**one, "assistant_masks": [0] * len(one["labels"])} for one in masked(chat_rows(TOK))]
    return trainer(guard, remasked(fix, rows))


@healthy("assistant-mask-empty", "collator-masks-everything", "collator-overwrites-mask", "labels-not-padded")
def assistant_mask_that_marks_the_answer(guard):
    return trainer(
        guard, [{**one, "assistant_masks": [int(label >= 0) for label in one["labels"]]} for one in chat_rows(TOK)]
    )


@error("collator-masks-everything", "the collator wipe")
def collator_wipes_the_labels(guard, fix):
    def wipe(rows):
        batch = hf.DataCollatorForSeq2Seq(TOK)(rows)
        batch["labels"][batch["attention_mask"] == 1] = -100
        return batch

    return trainer(guard, collator=collator_or(fix, wipe))


@warning("rows-dropped", "16 of 32 rows", "row 0, row 1, row 4", "set max_length=", stack="new")
def sft_drops_half_the_rows(guard, fix):
    return sft(guard, long_prompts(0.5), shuffle_dataset=True, **fix.settings(max_length=64))


@warning("rows-dropped", "at 64 tokens", "max_length=500 was set after the trainer was built", stack="new")
def limit_raised_after_sft_dropped_rows(guard, fix):
    built = sft(guard, long_prompts(0.5), **fix.settings(max_length=64))
    if not fix:
        built.args.max_length = 500
    return built


@healthy("rows-dropped", stack="mid")
def the_user_selects_rows_after_preparation(guard):
    built = sft(guard, long_prompts(0))
    built.train_dataset = built.train_dataset.select(range(8))
    return built


@warning("mask-inverted")
def chat_mask_inverted(guard, fix):
    return trainer(guard, remasked(fix, two_turn_rows([True, False] * 2), two_turn_rows([False, True] * 2)))


@warning("mask-inverted")
def plain_mask_inverted(guard, fix):
    if fix.says("put -100 on the prompt and keep the answer's ids"):
        return trainer(guard, plain_rows())
    flipped = (
        [token if label < 0 else -100 for token, label in zip(*one.values(), strict=True)] for one in plain_rows()
    )
    return trainer(guard, [{**one, "labels": labels} for one, labels in zip(plain_rows(), flipped, strict=True)])


@warning("user-turns-trained", '"<|im_start|>user\\n"')
def instruction_marker_never_found(guard, fix):
    return trainer(guard, remasked(fix, two_turn_rows([False, True, True, True]), two_turn_rows([False, True] * 2)))


@healthy("user-turns-trained")
def every_turn_trained(guard):
    return trainer(guard, two_turn_rows([True] * 4))


@healthy("user-turns-trained", "mask-inverted")
def only_the_last_answer_trained(guard):
    return trainer(guard, two_turn_rows([False, False, False, True]))


@healthy("user-turns-trained")
def whole_chats_trained_but_for_placeholders(guard):
    """As in the usual collator for images, which masks only the padding and the image's tokens."""
    rows, turn, image = two_turn_rows([True] * 4), len(ids(TOK, "<|im_start|>user\n")), [TOK.mask_token_id] * 64
    for one in rows:
        one["input_ids"][turn:turn], one["labels"][turn:turn] = image, [-100] * len(image)
    return trainer(guard, rows)


@healthy(noted=["user-turns-trained"], stack="mid")
def completion_of_several_turns(guard):
    def row(question, answer, other):
        later = [kit.assistant(answer), kit.user("Are you sure of that?"), kit.assistant(other)]
        return {"prompt": [kit.user(question)], "completion": later}

    return kit.sft(guard, [row(*fact) for fact in facts()])


def minus_one(rows):
    return [{**one, "labels": [max(label, -1) for label in one["labels"]]} for one in rows]


@error("ignore-value-wrong", "in place of -1")
def masked_with_minus_one(guard, fix):
    rows = fix.dataset("dataset.map", minus_one(chat_rows(TOK)), changes=["labels"])
    assert not fix or list(rows) == chat_rows(TOK)
    return trainer(guard, rows)


@healthy(noted=["ignore-value-wrong"])
def minus_one_under_a_loss_that_ignores_it(guard):
    class OwnLoss(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            logits, labels = model(inputs["input_ids"]).logits[:, :-1], inputs["labels"][:, 1:]
            return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels.clamp(min=-1), ignore_index=-1)

    return trainer(guard, minus_one(chat_rows(TOK)), cls=OwnLoss)


@error("no-model-inputs", "tokenize the dataset", "question")
def rows_never_tokenized(guard, fix):
    rows = kit.table([{"question": q, "answer": a} for q, a, _ in facts()])
    if fix.says("tokenize the dataset first"):
        rows = rows.map(lambda one: chat_row(TOK, one["question"], one["answer"]))
    return trainer(guard, rows)


@healthy("no-model-inputs", "labels-missing")
def collator_tokenizes_raw_text(guard):
    def collate(rows):
        batch = TOK([one["text"] + "<|im_end|>" for one in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    return trainer(guard, [{"text": f"{q} {a}"} for q, a, _ in facts()], collator=collate, remove_unused_columns=False)


@error("labels-missing", 'rename_column("topic", "labels")')
def label_column_removed_as_unused(guard, fix):
    rows = [{**TOK(q), "topic": index % 2} for index, (q, _, _) in enumerate(facts())]
    rows = fix.dataset("dataset.rename_column", rows, changes=["topic", "labels"])
    return trainer(guard, rows, model=kit.bert(TOK), collator=hf.DataCollatorWithPadding(TOK))


@error("labels-not-padded", "DataCollatorForSeq2Seq")
def collator_pads_only_the_inputs(guard, fix):
    return trainer(guard, collator=collator_or(fix, hf.DataCollatorWithPadding(TOK)))


@error("labels-not-padded", "DataCollatorForSeq2Seq")
def collator_pads_only_the_inputs_of_a_stream(guard, fix):
    collator = collator_or(fix, hf.DataCollatorWithPadding(TOK))
    return trainer(guard, kit.stream(chat_rows(TOK)), collator=collator, per_device_train_batch_size=8)


@warning("collator-overwrites-mask", "DataCollatorForLanguageModeling")
def collator_rebuilds_the_labels(guard, fix):
    collator = collator_or(fix, hf.DataCollatorForLanguageModeling(TOK, mlm=False))
    return trainer(guard, collator=collator, per_device_train_batch_size=1)


@info("no-supervised-tokens", "1 of 24 rows", "row 5")
def one_empty_row(guard, fix):
    rows = plain_rows()
    rows[5] = masked(rows)[5]
    return trainer(guard, unless_labeled(fix, rows, plain_rows()))


@healthy(noted=["no-supervised-tokens"])
def plain_text_with_many_blank_lines(guard):
    lines = [f"{q} {a}<|im_end|>" * (index % 3 > 0) for index, (q, a, _) in enumerate(facts())]
    collator = hf.DataCollatorForLanguageModeling(TOK, mlm=False)
    return trainer(guard, [TOK(line) for line in lines], collator=collator, per_device_train_batch_size=12)


@healthy("no-supervised-tokens", "response-marker-not-found", "ignore-value-wrong", "labels-unrelated")
def only_the_last_labels_are_kept(guard):
    rows = chat_rows(TOK)
    return trainer(guard, [{**one, "labels": [-100] * (len(one["labels"]) - 2) + one["labels"][-2:]} for one in rows])


@healthy("no-supervised-tokens", stack="mid")
def a_guarded_subclass_filters_its_own_rows(guard):
    class Filtering(trainguard.GuardedSFTTrainer):
        def _prepare_dataset(self, dataset, *args, **kwargs):
            return super()._prepare_dataset(dataset.select(range(16)).flatten_indices(), *args, **kwargs)

    return sft(guard, kit.chats(32), cls=Filtering)


@healthy(noted=["response-marker-not-found"])
def a_stream_that_starts_with_six_masked_rows(guard):
    rows = chat_rows(TOK, 40)
    return trainer(guard, kit.stream(masked(rows[:6]) + rows[6:]), max_steps=20)


@error("response-marker-not-found", "the first 256 rows loaded, up to step 4")
def a_long_stream_with_no_target(guard, fix):
    rows = remasked(fix, kit.stream(masked(chat_rows(TOK, 400))), chat_rows(TOK, 400))
    return trainer(guard, rows, per_device_train_batch_size=64, max_steps=6)


@error("no-supervised-tokens", 'nothing follows the marker "Answer:"')
def formatting_leaves_the_answer_out(guard, fix):
    has_answers = fix.says("put each answer into the text")
    texts = [ids(TOK, f"{q}\nAnswer:" + f" {a}<|im_end|>" * has_answers) for q, a, _ in facts()]
    return trainer(guard, [{"input_ids": tokens, "labels": after("Answer:", tokens)} for tokens in texts])


@error("no-supervised-tokens", "nothing follows the marker", "assistant")
def chats_end_with_the_generation_prompt(guard, fix):
    prompts = [chat_row(TOK, question, "", end="") for question, _, _ in facts()]
    return trainer(guard, chat_rows(TOK) if fix.says("add_generation_prompt") else prompts)


@error("no-supervised-tokens", "mlm_probability is 0")
def masked_lm_picks_no_token(guard, fix):
    collator = hf.DataCollatorForLanguageModeling(TOK, mlm_probability=0.5 if fix.says("mlm_probability") else 0.0)
    rows = [TOK(q) for q, _, _ in facts(40)]
    return trainer(guard, rows, model=kit.bert(TOK, hf.BertForMaskedLM), collator=collator)
