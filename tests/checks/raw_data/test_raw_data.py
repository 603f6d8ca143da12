import json
from pathlib import Path

import trainguard
from tests import kit
from tests.checks.preference.test_rollouts import online
from tests.checks.scenarios import error, healthy, info
from tests.kit import assistant, chats, facts, tokenizer, user
from trainguard import audit_data, clean
from trainguard.checks.fidelity.read.parts import strings_in


def sft(guard, rows, **settings):
    return kit.sft(guard, rows, cls=trainguard.GuardedSFTTrainer, **settings)


def dpo(guard, rows):
    return kit.dpo(guard, rows, trainguard.GuardedDPOTrainer)


def mended(fix, start, rows, **names):
    """The rows after the printed fix, which must keep every text of theirs."""
    if not fix:
        return rows
    result = fix.run(start, dataset=kit.table(rows), tokenizer=tokenizer(), **names)
    dataset = getattr(result, "dataset", result)
    for before, after in zip(rows, dataset, strict=True):
        texts = [text for text in strings_in(before) if text not in ("human", "gpt")]
        assert all(text in "".join(strings_in(after)) for text in texts)
    return dataset


def sharegpt(speaker, text):
    return {"from": speaker, "value": text}


def questions():
    return [{"question": q, "answer": a} for q, a, _ in facts()]


@error("dataset-empty", stack="mid")
def filter_left_nothing(guard, fix):
    is_mended = fix.says("print len(dataset) after each step")
    return sft(guard, kit.table(chats()).filter(lambda one: is_mended))


@error("dataset-empty")
def no_kto_rows(guard, fix):
    kept = range(24 if fix.says("print len(dataset) after each step") else 0)
    return kit.kto(guard, kit.table(kit.kto_rows()).select(list(kept)), trainguard.GuardedKTOTrainer)


@error("columns-missing", "'question': 'prompt'", "'answer': 'completion'", stack="mid")
def columns_of_another_name(guard, fix):
    return sft(
        guard, mended(fix, "dataset.rename_columns(", [{**one, "answer": " " + one["answer"]} for one in questions()])
    )


@error("columns-missing", "trainguard.clean(dataset, tokenizer)", stack="mid")
def alpaca_columns(guard, fix):
    return sft(
        guard, mended(fix, "trainguard.clean(", [{"instruction": q, "input": b, "output": a} for q, a, b in facts()])
    )


@error("columns-missing", "'input': 'context'", stack="mid")
def instructions_with_a_context(guard, fix):
    rows = [{"instruction": q, "context": b, "response": a} for q, a, b in facts()]
    return sft(guard, mended(fix, "trainguard.clean(", rows))


@error("cells-not-text", 'task="dpo"', stack="mid")
def sharegpt_pairs(guard, fix):
    rows = [
        {"conversations": [sharegpt("human", q)], "chosen": sharegpt("gpt", good), "rejected": sharegpt("gpt", bad)}
        for q, good, bad in facts()
    ]
    return dpo(guard, mended(fix, "trainguard.clean(", rows))


@error("marker-never-matches", 'under the role "gpt"', stack="mid")
def responses_only_under_sharegpt_roles(guard, fix):
    rows = [{"conversations": [sharegpt("human", q), sharegpt("gpt", a)]} for q, a, _ in facts()]
    return sft(guard, mended(fix, "trainguard.clean(", rows), extra={"responses_only": True})


@error("columns-missing", "'Chosen ': 'chosen'", stack="mid")
def column_with_a_capital_and_a_space(guard, fix):
    return dpo(guard, mended(fix, "dataset.rename_columns(", kit.table(kit.pairs()).rename_column("chosen", "Chosen ")))


@error("columns-missing", "'question': 'prompt'", stack="mid")
def grpo_with_no_prompt_column(guard, fix):
    class Renaming(trainguard.GuardedGRPOTrainer):
        def __init__(self, *args, train_dataset, **kwargs):
            rows = mended(fix, "dataset.rename_columns(", train_dataset.rename_column("prompt", "question"))
            super().__init__(*args, train_dataset=rows, **kwargs)

    return online(guard, cls=Renaming)


@error("null-cells", "rejected is None", "row 13", stack="mid")
def one_cell_is_none_in_a_shuffled_table(guard, fix):
    rows = kit.pairs()
    rows[10]["rejected"] = None
    table = kit.table(rows).select(range(23, -1, -1))
    return dpo(guard, fix.run("dataset.filter(", dataset=table) if fix else table)


@error("null-cells", "a message in messages", "row 4", stack="mid")
def one_message_has_no_content(guard, fix):
    rows = chats()
    rows[4]["messages"][1]["content"] = None
    return sft(guard, fix.run("trainguard.clean(", dataset=rows, tokenizer=tokenizer()).dataset if fix else rows)


@healthy("null-cells", "dataset-empty", "cells-not-text", "chat-template-missing", stack="mid")
def none_in_a_column_that_is_not_read(guard):
    return sft(
        guard,
        [{"text": f"{q} {a}", "source": None, "year": 2020} for q, a, _ in facts()],
        tok=tokenizer(chat_template=None),
    )


@error("message-keys-wrong", '"speaker" to "role"', stack="mid")
def messages_with_other_keys(guard, fix):
    key = "role" if fix.says('"speaker" to "role"') else "speaker"
    return sft(
        guard, [{"messages": [{key: "user", "content": q}, {key: "assistant", "content": a}]} for q, a, _ in facts()]
    )


@healthy("message-keys-wrong", stack="mid")
def sharegpt_keys_that_sft_converts(guard):
    return sft(
        guard,
        [{"conversations": [{"from": "user", "value": q}, {"from": "assistant", "value": a}]} for q, a, _ in facts()],
    )


@error("formats-mixed", "trainguard.clean", stack="mid")
def plain_prompt_with_chat_answers(guard, fix):
    rows = [{"prompt": q, "chosen": [assistant(good)], "rejected": [assistant(bad)]} for q, good, bad in facts()]
    return dpo(guard, mended(fix, "trainguard.clean(", rows))


@error("formats-mixed", "trainguard.clean", stack="mid")
def plain_prompt_beside_whole_chats(guard, fix):
    rows = [
        {"prompt": q, "chosen": [user(q), assistant(a)], "rejected": [user(q), assistant(b)]} for q, a, b in facts()
    ]
    return dpo(guard, mended(fix, "trainguard.clean(", rows))


@healthy("formats-mixed", stack="mid")
def chat_pairs_with_no_prompt_column(guard):
    return dpo(
        guard,
        [{"chosen": [user(q), assistant(good)], "rejected": [user(q), assistant(bad)]} for q, good, bad in facts()],
    )


@error("cells-not-text", "completion holds number", "cast_column")
def numbers_as_completions(guard, fix):
    rows = [{**one, "completion": index} for index, one in enumerate(kit.kto_rows())]
    return kit.kto(guard, mended(fix, "dataset.cast_column(", rows), trainguard.GuardedKTOTrainer)


@error("formatting-func-wrong-type", "a list", stack="mid")
def formatting_func_returns_a_list(guard, fix):
    wrap = str if fix.says("return one string") else lambda text: [text]
    return sft(guard, questions(), extra={"formatting_func": lambda one: wrap(one["question"] + one["answer"])})


@healthy("formatting-func-wrong-type", "columns-missing", stack="mid")
def formatting_func_returns_text(guard):
    return sft(guard, questions(), extra={"formatting_func": lambda one: f"{one['question']} {one['answer']}"})


@error("chat-template-missing", stack="mid")
def chats_for_a_base_tokenizer(guard, fix):
    return sft(
        guard, chats(), tok=tokenizer(chat_template=kit.CHATML if fix.says("set tokenizer.chat_template") else None)
    )


@error("marker-never-matches", 'set response_marker="<|im_start|>assistant\\n"', stack="mid")
def response_marker_of_another_model(guard, fix):
    return sft(guard, chats(), extra=fix.settings(response_marker="<start_of_turn>model\n"))


@healthy("marker-never-matches", stack="mid")
def responses_only(guard):
    return sft(guard, chats(), extra={"responses_only": True})


def write(text, encoding="utf-8"):
    Path("rows.jsonl").write_text(text, encoding=encoding)
    return "rows.jsonl"


def strict_tokenizer():
    refusal = (
        "{% if messages[1] and messages[1]['role'] == 'user' %}{{ raise_exception('roles must alternate') }}{% endif %}"
    )
    return tokenizer(chat_template=refusal + kit.CHATML)


def with_two_questions(*numbers):
    rows = chats()
    for number in numbers:
        rows[number]["messages"].insert(0, user("Hello?"))
    return rows


def cleaned(fix, rows, tok):
    return clean(rows, tok).dataset if fix.says("`trainguard clean`") else rows


@error("rows-rejected", "rows.jsonl:3", "must alternate")
def template_raises_on_one_row(guard, fix):
    data, tok = write("\n".join(map(json.dumps, with_two_questions(2)))), strict_tokenizer()
    return audit_data(cleaned(fix, data, tok), tok)


@error("rows-rejected", "2 of 24 rows", "must alternate", stack="mid")
def template_raises_while_the_trainer_is_built(guard, fix):
    tok = strict_tokenizer()
    return sft(guard, cleaned(fix, with_two_questions(2, 19), tok), tok=tok)


@error("rows-rejected", "eval_dataset", "must alternate", stack="mid")
def template_raises_in_a_worker_on_the_eval_set(guard, fix):
    tok, rows = strict_tokenizer(), chats(48)
    rows[40]["messages"].insert(0, user("Hello?"))
    return sft(guard, rows[:24], tok=tok, held_out=cleaned(fix, rows[24:], tok), dataset_num_proc=2)


@error("rows-rejected", "all 24 rows", "'bos' is undefined", stack="mid")
def template_raises_on_every_row(guard, fix):
    opening = "" if fix.says("correct what they all share: the chat template") else "{{ bos + '' }}"
    rows = [
        {"prompt": [user(q)], "chosen": [assistant(good)], "rejected": [assistant(bad)]} for q, good, bad in facts()
    ]
    tok = tokenizer(chat_template=opening + kit.CHATML)
    return kit.dpo(guard, rows, trainguard.GuardedDPOTrainer, extra={kit.TOKENIZER: tok})


@error("rows-rejected", "1 of 24 rows", "finds no prompt", stack="mid")
def one_pair_of_chats_shares_no_turn(guard, fix):
    rows = [{"chosen": [user(q), assistant(good)], "rejected": [user(q), assistant(bad)]} for q, good, bad in facts()]
    rows[5]["rejected"][0] = user("Hello?")
    return dpo(guard, cleaned(fix, rows, tokenizer()))


@info("file-read-differently", "UTF-16")
def file_in_utf16(guard, fix):
    encoding = "utf-8" if fix.says("save it as UTF-8") else "utf-16"
    return audit_data(write("\n".join(map(json.dumps, chats())), encoding), tokenizer())


@healthy("file-read-differently", "rows-rejected")
def clean_file(guard):
    return audit_data(write("\n".join(map(json.dumps, chats()))), tokenizer())
