from tests import kit
from tests.checks.scenarios import healthy, warning
from tests.kit import assistant, chat_row, chat_rows, facts, sft, tokenizer, trainer, user

TOK = tokenizer()
KNOWN_ROLES = kit.CHATML.replace("in messages %}", "in messages if m['role'] in ('system', 'user', 'assistant') %}")


def answering(answer):
    return [chat_row(TOK, q, answer(index, a)) for index, (q, a, _) in enumerate(facts())]


@warning("rows-identical", "all 24 rows")
def one_row_repeated(guard):
    return trainer(guard, chat_rows(TOK)[:1] * 24)


@healthy("rows-identical")
def each_row_four_times(guard):
    return trainer(guard, chat_rows(TOK, 6) * 4)


@warning("unfilled-placeholder", "{question}")
def question_never_filled_in(guard):
    return trainer(guard, [chat_row(TOK, "Question: {question}", a) for _, a, _ in facts()])


@warning("unfilled-placeholder", "{answer}", stack="mid")
def answer_never_filled_in(guard):
    return sft(guard, [{"text": q + " Reply: {answer}", "answer": a} for q, a, _ in facts()])


@healthy("unfilled-placeholder", stack="mid")
def format_instruction_with_braces(guard):
    rule = {"role": "system", "content": "Reply as follows.\nFinal: {answer}\nPut numbers in \\boxed{n}."}
    return sft(guard, [{"messages": [rule, user(q), assistant(a)], "answer": a} for q, a, _ in facts()])


@warning("answers-empty", 'the word "None"')
def answers_are_none(guard):
    return trainer(guard, answering(lambda index, answer: "None"))


@warning("answers-empty", 'the word "None"', "sampled", stack="mid")
def answers_are_none_in_plain_text(guard):
    return sft(guard, [{"text": f"{q}\nAnswer: None"} for q, _, _ in facts()])


@warning("answers-empty", "empty in 12 of 24", stack="mid")
def half_the_answers_are_empty(guard):
    return sft(guard, [{"messages": [user(q), assistant(a * (index % 2))]} for index, (q, a, _) in enumerate(facts())])


@healthy(noted=["answers-empty"])
def none_is_the_usual_answer(guard):
    return trainer(guard, answering(lambda index, answer: "None" if index % 3 else answer))


@warning("answers-identical")
def one_answer_for_every_question(guard):
    return trainer(guard, answering(lambda index, answer: "It docks in 3 days."))


@warning("turns-skipped", "'bot'", stack="mid")
def template_leaves_out_an_unknown_role(guard):
    rows = [{"messages": [user(q), {"role": "bot", "content": a}]} for q, a, _ in facts()]
    return sft(guard, rows, tok=tokenizer(chat_template=KNOWN_ROLES))


@healthy("turns-skipped", "rows-identical", stack="mid")
def shared_system_prompt(guard):
    rows = [{"messages": [{"role": "system", "content": kit.FILLER}, *one["messages"]]} for one in kit.chats()]
    return sft(guard, rows, tok=tokenizer(chat_template=KNOWN_ROLES))


@warning("eval-rows-in-train", "4 of 8 eval rows", "row 4, row 5")
def half_the_eval_set_is_in_train(guard):
    return trainer(guard, held_out=chat_rows(TOK, 4, seed=1) + chat_rows(TOK)[:4])


@healthy("eval-rows-in-train")
def eval_set_split_from_the_same_table(guard):
    split = kit.table(chat_rows(TOK, 32)).train_test_split(8, seed=0)
    return trainer(guard, split["train"], held_out=split["test"], eval_strategy="steps", eval_steps=2)
