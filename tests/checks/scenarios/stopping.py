import transformers as hf

from tests import kit
from tests.checks.scenarios import healthy, warning
from tests.kit import FILLER, assistant, chat_rows, facts, ids, row, sft, tokenizer, trainer, user

TOK = tokenizer()


def documents(tok, start=""):
    return [{"input_ids": ids(tok, f"{start}{q} {a}<|im_end|>")} for q, a, _ in facts()]


def long_answers(share):
    return [
        {"prompt": [user(q)], "completion": [assistant(a + FILLER * (index < 24 * share))]}
        for index, (q, a, _) in enumerate(facts())
    ]


@warning("stop-token-masked", "DataCollatorForLanguageModeling masks every pad id")
def pad_is_eos_under_the_stock_collator(guard):
    tok = tokenizer(pad_token="<|im_end|>")
    return trainer(guard, documents(tok), tok=tok, collator=hf.DataCollatorForLanguageModeling(tok, mlm=False))


def masks_pad_ids(tok):
    def collate(rows):
        batch = hf.DataCollatorForSeq2Seq(tok)(rows)
        batch["labels"][batch["labels"] == tok.pad_token_id] = -100
        return batch

    return collate


@warning("stop-token-masked", "collate masks every pad id")
def pad_is_eos_under_a_custom_collator(guard):
    tok = tokenizer(pad_token="<|im_end|>")
    return trainer(guard, tok=tok, collator=masks_pad_ids(tok))


@warning("stop-token-masked", "the pad token is the EOS token", "sample")
def pad_is_eos_in_a_stream(guard):
    tok = tokenizer(pad_token="<|im_end|>")
    return trainer(guard, kit.stream(chat_rows(tok)), tok=tok, collator=masks_pad_ids(tok), max_steps=4)


@warning("stop-token-masked", "ends just before")
def mask_ends_one_token_early(guard):
    return trainer(guard, [{**one, "labels": [*one["labels"][:-1], -100]} for one in chat_rows(TOK)])


@healthy("stop-token-masked", "padding-trained", "double-bos")
def pad_is_eos_and_bos_with_left_padding(guard):
    tok = tokenizer(pad_token="<|im_end|>", bos_token="<|im_end|>", padding_side="left")
    return trainer(guard, tok=tok, collator=hf.DataCollatorForSeq2Seq(tok, pad_to_multiple_of=16))


@warning("stop-token-truncated", "max_length=64", "set max_length=", stack="mid")
def every_answer_runs_past_the_limit(guard):
    return sft(guard, long_answers(1), max_length=64)


@healthy(noted=["stop-token-truncated"], stack="mid")
def a_few_answers_run_past_the_limit(guard):
    return sft(guard, long_answers(0.15), max_length=64)


@warning("end-of-turn-not-a-stop", "eos_token_id=[3, 2]")
def base_model_taught_a_chat_template(guard):
    return trainer(guard, tok=tokenizer(eos_token="<|bos|>"))


@healthy("end-of-turn-not-a-stop")
def end_of_turn_is_in_the_generation_config(guard):
    tok = tokenizer(eos_token="<|bos|>")
    model = kit.llama(tok)
    model.generation_config.eos_token_id = [3, 2]
    return trainer(guard, tok=tok, model=model)


@warning("no-stop-token", "append tokenizer.eos_token")
def no_eos_after_the_answer(guard):
    return trainer(guard, [row(ids(TOK, q), ids(TOK, " " + a)) for q, a, _ in facts()])


@warning("no-stop-token")
def no_eos_after_a_seq2seq_target(guard):
    model = kit.t5(TOK)
    rows = [{"input_ids": ids(TOK, q), "labels": ids(TOK, a)} for q, a, _ in facts()]
    return trainer(guard, rows, model=model, collator=hf.DataCollatorForSeq2Seq(TOK, model), cls=hf.Seq2SeqTrainer)


@healthy("packed-examples-attend", noted=["no-stop-token"])
def pretraining_blocks_with_no_eos(guard):
    text = ids(TOK, " ".join(" ".join(one) for one in facts(40)))
    return trainer(guard, [{"input_ids": text[at : at + 31], "labels": text[at : at + 31]} for at in range(0, 620, 31)])


@warning("no-stop-token", "append tokenizer.eos_token")
def sentences_of_one_template_and_one_length(guard):
    opening = ids(TOK, kit.FILLER)[:13]
    texts = [[*opening, 100 + index, 200 + index, 50] for index in range(24)]
    return trainer(guard, [{"input_ids": text, "labels": text} for text in texts])


@warning("double-bos", "add_special_tokens=False")
def bos_twice(guard):
    return trainer(guard, documents(TOK, "<|bos|><|bos|>"), collator=hf.DataCollatorForLanguageModeling(TOK, mlm=False))


@healthy("double-bos")
def bos_once(guard):
    return trainer(guard, documents(TOK, "<|bos|>"), collator=hf.DataCollatorForLanguageModeling(TOK, mlm=False))


@healthy(noted=["stop-token-truncated"], stack="mid")
def long_documents_cut_for_pretraining(guard):
    return sft(guard, [{"text": q + FILLER * 8} for q, _, _ in facts(8)], max_length=512)
