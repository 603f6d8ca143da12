import json
from pathlib import Path

import trainguard
from tests import kit
from tests.checks.scenarios import error, healthy, info
from tests.checks.scenarios.rollouts import online
from tests.kit import assistant, chats, facts, tokenizer, user
from trainguard import audit_data


def sft(guard, rows, **settings):
    return kit.sft(guard, rows, cls=trainguard.GuardedSFTTrainer, **settings)


def dpo(guard, rows):
    return kit.dpo(guard, rows, trainguard.GuardedDPOTrainer)


def questions():
    return [{"question": q, "answer": a} for q, a, _ in facts()]


@error("dataset-empty", stack="mid")
def filter_left_nothing(guard):
    return sft(guard, kit.table(chats()).filter(lambda one: False))


@error("dataset-empty")
def no_kto_rows(guard):
    return kit.kto(guard, kit.table(kit.kto_rows()).select([]), trainguard.GuardedKTOTrainer)


@error("columns-missing", "'question': 'prompt'", "'answer': 'completion'", stack="mid")
def columns_of_another_name(guard):
    return sft(guard, questions())


@error("columns-missing", "'Chosen ': 'chosen'", stack="mid")
def column_with_a_capital_and_a_space(guard):
    return dpo(guard, kit.table(kit.pairs()).rename_column("chosen", "Chosen "))


@error("columns-missing", "'question': 'prompt'", stack="mid")
def grpo_with_no_prompt_column(guard):
    class Renaming(trainguard.GuardedGRPOTrainer):
        def __init__(self, *args, train_dataset, **kwargs):
            super().__init__(*args, train_dataset=train_dataset.rename_column("prompt", "question"), **kwargs)

    return online(guard, cls=Renaming)


@error("null-cells", "rejected is None", "row 13", stack="mid")
def one_cell_is_none_in_a_shuffled_table(guard):
    rows = kit.pairs()
    rows[10]["rejected"] = None
    return dpo(guard, kit.table(rows).select(range(23, -1, -1)))


@error("null-cells", "a message in messages", "row 4", stack="mid")
def one_message_has_no_content(guard):
    rows = chats()
    rows[4]["messages"][1]["content"] = None
    return sft(guard, rows)


@healthy("null-cells", "dataset-empty", "cells-not-text", "chat-template-missing", stack="mid")
def none_in_a_column_that_is_not_read(guard):
    return sft(
        guard,
        [{"text": f"{q} {a}", "source": None, "year": 2020} for q, a, _ in facts()],
        tok=tokenizer(chat_template=None),
    )


@error("message-keys-wrong", '"speaker" to "role"', stack="mid")
def messages_with_other_keys(guard):
    return sft(
        guard,
        [
            {"messages": [{"speaker": "user", "content": q}, {"speaker": "assistant", "content": a}]}
            for q, a, _ in facts()
        ],
    )


@healthy("message-keys-wrong", stack="mid")
def sharegpt_keys_that_sft_converts(guard):
    return sft(
        guard,
        [{"conversations": [{"from": "user", "value": q}, {"from": "assistant", "value": a}]} for q, a, _ in facts()],
    )


@error("formats-mixed", '"role": "user"', stack="mid")
def plain_prompt_with_chat_answers(guard):
    return dpo(
        guard, [{"prompt": q, "chosen": [assistant(good)], "rejected": [assistant(bad)]} for q, good, bad in facts()]
    )


@healthy("formats-mixed", stack="mid")
def chat_pairs_with_no_prompt_column(guard):
    return dpo(
        guard,
        [{"chosen": [user(q), assistant(good)], "rejected": [user(q), assistant(bad)]} for q, good, bad in facts()],
    )


@error("cells-not-text", "completion holds number", "cast_column")
def numbers_as_completions(guard):
    return kit.kto(
        guard, [{**one, "completion": index} for index, one in enumerate(kit.kto_rows())], trainguard.GuardedKTOTrainer
    )


@error("formatting-func-wrong-type", "a list", stack="mid")
def formatting_func_returns_a_list(guard):
    return sft(guard, questions(), extra={"formatting_func": lambda one: [one["question"] + one["answer"]]})


@healthy("formatting-func-wrong-type", "columns-missing", stack="mid")
def formatting_func_returns_text(guard):
    return sft(guard, questions(), extra={"formatting_func": lambda one: f"{one['question']} {one['answer']}"})


@error("chat-template-missing", stack="mid")
def chats_for_a_base_tokenizer(guard):
    return sft(guard, chats(), tok=tokenizer(chat_template=None))


@error("marker-never-matches", 'set response_marker="<|im_start|>assistant\\n"', stack="mid")
def response_marker_of_another_model(guard):
    return sft(guard, chats(), extra={"response_marker": "<start_of_turn>model\n"})


@healthy("marker-never-matches", stack="mid")
def responses_only(guard):
    return sft(guard, chats(), extra={"responses_only": True})


def write(text, encoding="utf-8"):
    Path("rows.jsonl").write_text(text, encoding=encoding)
    return "rows.jsonl"


@error("rows-rejected", "rows.jsonl:3", "must alternate")
def template_raises_on_one_row(guard):
    rows = chats()
    rows[2]["messages"].insert(0, user("Hello?"))
    strict = (
        "{% if messages[1] and messages[1]['role'] == 'user' %}{{ raise_exception('roles must alternate') }}{% endif %}"
    )
    return audit_data(write("\n".join(map(json.dumps, rows))), tokenizer(), chat_template=strict + kit.CHATML)


@info("file-read-differently", "UTF-16")
def file_in_utf16(guard):
    return audit_data(write("\n".join(map(json.dumps, chats())), "utf-16"), tokenizer())


@healthy("file-read-differently", "rows-rejected")
def clean_file(guard):
    return audit_data(write("\n".join(map(json.dumps, chats()))), tokenizer())
