from tests import kit
from tests.checks.scenarios import healthy, warning
from tests.kit import assistant, chat_row, chat_rows, facts, sft, tokenizer, trainer, user

TOK = tokenizer()


def answering(answer):
    return [chat_row(TOK, q, answer(index, a)) for index, (q, a, _) in enumerate(facts())]


@warning("rows-identical", "all 24 rows")
def one_row_repeated(guard, fix):
    return trainer(guard, chat_rows(TOK) if fix.says("each row's own fields") else chat_rows(TOK)[:1] * 24)


@healthy("rows-identical")
def each_row_four_times(guard):
    return trainer(guard, chat_rows(TOK, 6) * 4)


@warning("unfilled-placeholder", "{question}")
def question_never_filled_in(guard, fix):
    fill = str.format if fix.says("fill in each row's fields") else lambda text, question: text
    return trainer(guard, [chat_row(TOK, fill("Question: {question}", question=q), a) for q, a, _ in facts()])


@warning("unfilled-placeholder", "{answer}", stack="mid")
def answer_never_filled_in(guard, fix):
    fill = str.format if fix.says("fill in each row's fields") else lambda text, answer: text
    return sft(guard, [{"text": fill(q + " Reply: {answer}", answer=a), "answer": a} for q, a, _ in facts()])


@healthy("unfilled-placeholder", stack="mid")
def format_instruction_with_braces(guard):
    rule = {"role": "system", "content": "Reply as follows.\nFinal: {answer}\nPut numbers in \\boxed{n}."}
    return sft(guard, [{"messages": [rule, user(q), assistant(a)], "answer": a} for q, a, _ in facts()])


@warning("answers-empty", 'the word "None"')
def answers_are_none(guard, fix):
    field = "answer" if fix.says("name of the answer field") else "output"
    return trainer(guard, answering(lambda index, answer: str({"answer": answer}.get(field))))


@warning("answers-empty", 'the word "None"', "sampled", stack="mid")
def answers_are_none_in_plain_text(guard, fix):
    is_mended = fix.says("name of the answer field")
    return sft(guard, [{"text": f"{q}\nAnswer: {a if is_mended else None}"} for q, a, _ in facts()])


@warning("answers-empty", "empty in 12 of 24", stack="mid")
def half_the_answers_are_empty(guard, fix):
    rows = [{"messages": [user(q), assistant(a * (index % 2))]} for index, (q, a, _) in enumerate(facts())]
    return sft(guard, rows[1::2] if fix.says("filter out the rows that have none") else rows)


@healthy(noted=["answers-empty"])
def none_is_the_usual_answer(guard):
    return trainer(guard, answering(lambda index, answer: "None" if index % 3 else answer))


@warning("answers-identical")
def one_answer_for_every_question(guard, fix):
    is_mended = fix.says("from its own field")
    return trainer(guard, answering(lambda index, answer: answer if is_mended else "It docks in 3 days."))


@healthy(noted=["answers-empty"])
def a_third_of_the_questions_are_unanswerable(guard):
    rows = [dict(TOK(q, text_target=a * bool(index % 3) + "<|im_end|>")) for index, (q, a, _) in enumerate(facts())]
    return trainer(guard, rows, model=kit.t5(TOK))


@warning("eval-rows-in-train", "4 of 8 eval rows", "row 4, row 5")
def half_the_eval_set_is_in_train(guard, fix):
    rows, held_out = chat_rows(TOK), chat_rows(TOK, 4, seed=1) + chat_rows(TOK)[:4]
    if fix.says("remove duplicates, then split once"):
        distinct = {tuple(one["input_ids"]): one for one in rows + held_out}
        rows, held_out = kit.table(list(distinct.values())).train_test_split(8, seed=0).values()
    return trainer(guard, rows, held_out=held_out)


@healthy("eval-rows-in-train")
def eval_set_split_from_the_same_table(guard):
    split = kit.table(chat_rows(TOK, 32)).train_test_split(8, seed=0)
    return trainer(guard, split["train"], held_out=split["test"], eval_strategy="steps", eval_steps=2)
