import json
from pathlib import Path

import transformers as hf

from tests import kit
from tests.checks.scenarios import healthy, info, warning
from tests.kit import assistant, chats, facts, ids, render, sft, tokenizer, trainer, user
from trainguard import audit_data, clean

TOK = tokenizer()
KNOWN_ROLES = kit.CHATML.replace("in messages %}", "in messages if m['role'] in ('system', 'user', 'assistant') %}")


def under_roles(asks, answers):
    return [{"messages": [{"role": asks, "content": q}, {"role": answers, "content": a}]} for q, a, _ in facts()]


def renamed(fix, rows):
    return fix.run("dataset.map(", dataset=kit.table(rows)) if fix else rows


def cleaned(fix, rows, kept):
    if not fix.says("`trainguard clean`"):
        return rows
    dataset = clean(rows, TOK).dataset
    assert len(dataset) == kept
    return dataset


@warning("turns-skipped", "'bot'", stack="mid")
def template_leaves_out_an_unknown_role(guard, fix):
    return sft(guard, renamed(fix, under_roles("user", "bot")), tok=tokenizer(chat_template=KNOWN_ROLES))


@healthy("turns-skipped", "rows-identical", "answer-missing", "chat-markup-in-text", stack="mid")
def shared_system_prompt(guard):
    rows = [{"messages": [{"role": "system", "content": kit.FILLER}, *one["messages"]]} for one in chats()]
    return sft(guard, rows, tok=tokenizer(chat_template=KNOWN_ROLES))


@warning("role-unknown", "'gpt', 'human'", stack="mid")
def sharegpt_roles_reach_the_template(guard, fix):
    rows = [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a, _ in facts()]
    return sft(guard, fix.run("trainguard.clean(", dataset=rows, tokenizer=TOK).dataset if fix else rows)


@warning("role-unknown", "'gpt', 'human'", "the headers of 8 rows")
def sharegpt_roles_in_tokenized_rows(guard, fix):
    rows = chats() if fix.says('"user", "assistant"') else under_roles("human", "gpt")
    texts = [ids(TOK, render(TOK, one["messages"])) for one in rows]
    return trainer(guard, [{"input_ids": one, "labels": one} for one in texts])


@healthy("role-unknown", stack="mid")
def template_renames_the_roles_itself(guard):
    template = kit.CHATML.replace("m['role']", "{'human': 'user', 'gpt': 'assistant'}.get(m['role'], m['role'])")
    return sft(guard, under_roles("human", "gpt"), tok=tokenizer(chat_template=template))


@healthy("role-unknown")
def own_code_renames_the_roles_and_keeps_the_column(guard):
    rows = zip(under_roles("human", "gpt"), kit.chat_rows(TOK), strict=True)
    return trainer(guard, [{**raw, **tokens} for raw, tokens in rows])


@warning("answer-missing", "6 of 24", stack="mid")
def chats_that_only_ask(guard, fix):
    rows = [{"messages": one["messages"][: 2 if index % 4 else 1]} for index, one in enumerate(chats())]
    return sft(guard, cleaned(fix, rows, kept=18))


@healthy("answer-missing")
def answers_are_in_a_column_of_their_own(guard):
    return trainer(guard, [{"messages": [user(q)], "response": a, **kit.chat_row(TOK, q, a)} for q, a, _ in facts()])


@warning("content-empty", "12 of 24", stack="mid")
def half_the_questions_are_blank(guard, fix):
    rows = [{"messages": [user(q if index % 2 else " "), assistant(a)]} for index, (q, a, _) in enumerate(facts())]
    return sft(guard, cleaned(fix, rows, kept=12))


@warning("content-empty", "8 of 24")
def texts_to_classify_are_blank(guard, fix):
    texts = [q * bool(index % 3) for index, (q, _, _) in enumerate(facts())]
    texts = list(filter(None, texts)) if fix.says("drop the rows") else texts
    rows = [{**TOK(f"<|bos|>{text}"), "label": index % 2} for index, text in enumerate(texts)]
    return trainer(guard, rows, model=kit.bert(TOK), collator=hf.DataCollatorWithPadding(TOK))


@warning("chat-markup-in-text", "<|im_end|>", stack="mid")
def answers_end_in_the_end_of_turn_token(guard, fix):
    end = "" if fix.says("keep only the words") else "<|im_end|>"
    return sft(guard, [{"messages": [user(q), assistant(a + end)]} for q, a, _ in facts()])


@info("chat-markup-in-text", "[/INST]", "row 7")
def one_answer_has_another_models_markup(guard, fix):
    rows = chats()
    rows[7]["messages"][1]["content"] += " [/INST] And then?"
    return audit_data(cleaned(fix, rows, kept=23), TOK)


@healthy("chat-markup-in-text")
def questions_about_another_models_markup(guard):
    return audit_data([{"messages": [user(f"{q} What is [INST]?"), assistant(a)]} for q, a, _ in facts()], TOK)


def labeled(labels, texts=None):
    texts = texts or [q for q, _, _ in facts(len(labels))]
    return [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]


def classify(guard, rows):
    table = kit.table(rows).class_encode_column("label").map(lambda one: TOK(one["text"]))
    model = kit.bert(TOK, num_labels=table.features["label"].num_classes)
    return trainer(guard, table, model=model, collator=hf.DataCollatorWithPadding(TOK))


def respelled(fix, labels):
    mapping = fix.run("{") if fix else {}
    return labeled([mapping.get(label, label) for label in labels])


@warning("class-spelt-twice", "'Late': 'late'", "'early ': 'early'")
def numbered_labels_differ_by_case_and_spaces(guard, fix):
    return classify(guard, respelled(fix, ["late", "early"] * 11 + ["Late", "early "]))


@info("class-spelt-twice", "'dleayed' beside 'delayed'")
def one_label_of_a_file_has_a_typo(guard, fix):
    last = "delayed" if fix.says("correct the label") else "dleayed"
    return audit_data(labeled(["delayed", "punctual"] * 24 + [last]), TOK)


@healthy("class-spelt-twice", "class-blank", "text-under-two-labels")
def classes_with_similar_names(guard):
    return classify(guard, labeled(["a", "A", "agree", "disagree", "pier_1", "pier_2"] * 4))


def with_eval_labels(names):
    held_out = labeled(names * 4, [q for q, _, _ in facts(8, seed=1)])
    return audit_data(labeled(["late", "early"] * 12), TOK, eval_data=held_out)


@warning("eval-class-not-in-train", "4 of 8", "'delayed'")
def eval_file_has_its_own_name_for_a_class(guard, fix):
    return with_eval_labels(["late" if fix.says("one name in both files") else "delayed", "early"])


@healthy("eval-class-not-in-train")
def eval_file_meets_the_classes_in_another_order(guard):
    return with_eval_labels(["early", "late"])


@warning("class-blank", "2 of 24")
def blank_label_became_a_class(guard, fix):
    return classify(guard, labeled(["late", "early"] * 11 + ([] if fix.says("drop them") else ["", " "])))


@warning("text-under-two-labels", "all 24 rows")
def each_text_has_a_row_for_each_label(guard, fix):
    rows = labeled(["late", "early"] * 12, [q for q, _, _ in facts(12) for _ in range(2)])
    return classify(guard, rows[::4] + rows[3::4] if fix.says("keep one label for each text") else rows)


@warning("layout-needs-converting", "as Alpaca")
def alpaca_file(guard, fix):
    data = [{"instruction": q, "input": b, "output": a} for q, a, b in facts()]
    return audit_data(fix.run("trainguard.clean(", data=data, tokenizer=TOK).dataset if fix else data, TOK)


@healthy("layout-needs-converting", "line-broken")
def file_in_the_trainers_layout(guard):
    return audit_data(chats(), TOK)


@info("line-broken", "rows.jsonl:3")
def one_line_is_cut_short(guard, fix):
    lines = list(map(json.dumps, chats()))
    lines[2] = lines[2] if fix.says("fix them in the input") else lines[2][:40]
    Path("rows.jsonl").write_text("\n".join(lines))
    return clean("rows.jsonl", TOK).report
