from tests import kit
from tests.checks.scenarios import healthy, warning


def sharing_a_limit(tok, prompt_tokens):
    """Each row keeps the start of its prompt and the start of its answer."""
    rows = []
    for question, answer, _ in kit.facts():
        prompt = kit.ids(tok, kit.render(tok, [kit.user(question)], add_generation_prompt=True))
        rows.append(kit.row(prompt[:prompt_tokens], kit.ids(tok, answer + kit.FILLER)[:9]))
    return rows


@warning("prompts-truncated", "a limit of 16 tokens")
def prompt_and_answer_cut_to_share_a_limit(guard, fix):
    tok = kit.tokenizer()
    return kit.trainer(guard, kit.chat_rows(tok) if fix.says("raise max_length") else sharing_a_limit(tok, 7))


@healthy("prompts-truncated")
def short_rows_of_one_length_that_are_no_chats(guard):
    tok = kit.tokenizer()
    rows = [kit.row([40 + number, 41, 90 - number], [100 + number, tok.eos_token_id]) for number in range(24)]
    return kit.trainer(guard, rows)
