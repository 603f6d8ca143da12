"""clean: nothing good is lost, every bad row is named, and the trainer takes the result."""

import json
from pathlib import Path

import datasets
import pytest

from tests import kit
from tests.checks.fidelity.test_fidelity import TOOLS, WITH_TOOLS, bare_pairs, tool_chats
from tests.cli.test_commands import MODEL, call
from tests.data_files.test_reading import as_csv, as_lines, in_layout, saved
from tests.kit import assistant, facts, user
from trainguard import Report, TrainGuard, TrainGuardError, audit_data, clean

TOK = kit.tokenizer()
BAD_LINES = [
    ("null-cells", json.dumps({"messages": None})),
    ("null-cells", json.dumps({"messages": [user("Why?"), assistant(None)]})),
    ("content-empty", json.dumps({"messages": []})),
    ("content-empty", json.dumps({"messages": [user("Why?"), assistant(" \n")]})),
    ("answer-missing", json.dumps({"messages": [user("Why?")]})),
    ("role-unknown", json.dumps({"messages": [user("Why?"), {"role": "asistant", "content": "So."}]})),
    ("message-keys-wrong", json.dumps({"messages": [user("Why?"), {"role": "assistant", "text": "So."}]})),
    ("chat-markup-in-text", json.dumps({"messages": [user("Why?"), assistant("So.<|im_end|>")]})),
    ("answers-truncated-away", json.dumps({"messages": [user(kit.FILLER * 2), assistant("So.")]})),
    ("line-broken", '{"messages": [{"role": "user", "content": "Wh'),
    ("line-broken", "[1, 2"),
]


def dirty_file():
    """Each bad line stands after ten good ones."""
    good = list(map(json.dumps, kit.chats(10 * len(BAD_LINES))))
    lines = [line for at, (_, bad) in enumerate(BAD_LINES) for line in (*good[10 * at : 10 * at + 10], bad)]
    return saved("dirty.jsonl", "\n".join(lines))


def test_every_bad_row_is_listed_with_its_place_and_reason():
    cleaned = clean(dirty_file(), TOK, max_length=128)
    assert cleaned.rejected == {11 * at + 10: code for at, (code, _) in enumerate(BAD_LINES)}
    assert [one.place for one in cleaned.rejections] == [f"dirty.jsonl:{row + 1}" for row in cleaned.rejected]
    assert "'asistant'" in cleaned.rejections[5].reason
    assert cleaned.dataset.to_list() == kit.chats(110)
    assert (
        cleaned.report.ok and {row: one.code for one in cleaned.report.findings for row in one.rows} == cleaned.rejected
    )


def test_an_ignored_fault_keeps_its_rows():
    assert "role-unknown" not in clean(dirty_file(), TOK, ignore=["role-unknown"]).rejected.values()


def test_findings_about_the_kept_rows_name_them_as_in_the_input():
    rows = kit.chats()
    rows[2], rows[9] = {"messages": None}, {"messages": [user("Why?"), assistant(kit.FILLER)]}
    (cut,) = (one for one in clean(rows, TOK, max_length=48).report.findings if one.code == "stop-token-truncated")
    assert (cut.rows, cut.places) == ((9,), ("row 9",))


@kit.needs("mid")
@pytest.mark.parametrize(
    ("layout", "build"),
    [
        ("Alpaca", kit.sft),
        ("ShareGPT", kit.sft),
        ("ShareGPT preference pairs", kit.dpo),
        ("KTO labels on messages", kit.kto),
    ],
)
def test_the_trainer_takes_the_saved_result_and_finds_nothing_lost(layout, build):
    assert kit.codes(audit_data(in_layout(layout), TOK).findings) == ["layout-needs-converting"]
    clean(in_layout(layout), TOK).save("clean.jsonl")
    assert not audit_data("clean.jsonl", TOK).findings
    guard = TrainGuard()
    trainer = build(guard, datasets.Dataset.from_json("clean.jsonl", cache_dir="cache"))
    trainer.train()
    assert len(trainer.train_dataset) == 24 and not kit.codes(guard.report.findings)


@kit.needs("new")
@pytest.mark.parametrize("name", ["clean.jsonl", "clean.parquet"])
def test_each_tool_keeps_its_own_arguments_in_a_file(name):
    rows = tool_chats(arguments=lambda at: ("tide", {"port": "Køge"}) if at % 2 else ("locate", {"ship": at / 8}))
    clean(rows, kit.tokenizer(chat_template=WITH_TOOLS)).save(name)
    loaded = datasets.load_dataset(name.rpartition(".")[2].rstrip("l"), data_files=name, cache_dir="cache")["train"]
    for before, after in zip(rows, loaded, strict=True):
        assert after["messages"][1]["tool_calls"] == before["messages"][1]["tool_calls"]


def test_a_saved_file_has_every_digit():
    clean(tool_chats(arguments=lambda at: (f"tide{at % 2}", {f"level{at % 2}": at / 7})), TOK).save("clean.jsonl")
    assert str(2 / 7) in Path("clean.jsonl").read_text()


def test_other_columns_stay_and_those_that_a_trainer_would_read_are_renamed():
    rows = [{**one, "prompt": "Why?", "day": "2020-01-01", "id": at} for at, one in enumerate(kit.chats())]
    first = clean(rows, TOK).dataset[0]
    assert first == {**kit.chats()[0], "original_prompt": "Why?", "day": "2020-01-01", "id": 0}


def test_a_column_of_system_prompts_reaches_plain_pairs():
    first = clean([{**one, "system": "Be a pilot."} for one in kit.pairs()], TOK).dataset[0]
    assert first["prompt"] == "Be a pilot.\n" + kit.pairs()[0]["prompt"]


def test_a_classification_file_is_counted_and_its_spellings_are_joined():
    labels = ["late", "early"] * 10 + ["Late ", None, " "]
    name = saved("a.csv", as_csv([{"text": q, "label": one} for (q, _, _), one in zip(facts(23), labels, strict=True)]))
    report = audit_data(name, TOK, eval_data=[{"text": q, "label": "late"} for q, _, _ in facts(23)[:4]])
    assert report.summary[0] == "read as labeled texts, for classification"
    assert set(kit.codes(report.findings)) == {"null-cells", "class-spelt-twice", "eval-rows-in-train"}
    assert "'late': 10" in str(report) and "late" not in str(Report.from_dict(report.to_dict()).without_excerpts())
    cleaned = clean(name, TOK)
    assert cleaned.rejected == {21: "null-cells", 22: "null-cells"}
    assert cleaned.dataset.features["label"].names == ["early", "late"] and cleaned.dataset[20]["label"] == 1


def test_a_blank_label_does_not_renumber_the_others():
    rows = [{"text": q, "label": str(at % 12) if at else " "} for at, (q, _, _) in enumerate(facts())]
    assert list(clean(rows, TOK).dataset["label"]) == [at % 12 for at in range(1, 24)]


def test_class_names_and_a_second_system_prompt_stay():
    table = kit.table([{"text": q, "label": "ab"[at % 2]} for at, (q, _, _) in enumerate(facts())])
    assert clean(table.class_encode_column("label"), TOK).dataset.features["label"].names == ["a", "b"]
    system = {"role": "system", "content": "Be brief."}
    rows = [{"messages": [system, *one["messages"]], "system": "Be kind.", "labels": ["ports"]} for one in kit.chats()]
    assert clean(rows, TOK).dataset[0] == {
        "messages": rows[0]["messages"],
        "system": "Be kind.",
        "original_labels": ["ports"],
    }


@kit.needs("new")
def test_arguments_keep_their_nulls_and_their_whole_numbers():
    rows = tool_chats(arguments=lambda at: ("tide", {"level": 2.5 if at else 3, "port": None}))
    call = clean(rows, kit.tokenizer(chat_template=WITH_TOOLS)).dataset[0]["messages"][1]["tool_calls"][0]
    assert json.dumps(call["function"]["arguments"]) == '{"level": 3, "port": null}'


def test_saving_refuses_what_json_cannot_hold_and_an_eval_file():
    held_out = saved("eval.jsonl", as_lines(kit.chats(4, seed=1)))
    cleaned = clean([{**one, "photo": b"\x89PNG"} for one in kit.chats()], TOK, eval_data=held_out)
    with pytest.raises(ValueError, match="is an input"):
        cleaned.save(held_out, overwrite=True)
    with pytest.raises(ValueError, match="cannot hold a bytes"):
        cleaned.save("clean.jsonl")
    assert not Path("clean.jsonl").exists()


def test_data_that_cannot_be_converted_raises_with_the_mapping():
    with pytest.raises(TrainGuardError, match="--column prompt=question"):
        clean([{"question": q, "answer": a} for q, a, _ in facts()], TOK)


def test_rejecting_every_row_is_an_error():
    cleaned = clean(kit.chats(), TOK, max_length=4)
    assert not len(cleaned.dataset) and cleaned.report.errors[0].edits[0].setting == "max_length"


def test_the_command_lists_every_row_and_writes_the_rest():
    result = call("clean", dirty_file(), *MODEL, "--max-length", 128, "-o", "clean.jsonl")
    assert result.exit_code == 0 and Path("clean.jsonl").read_text() == as_lines(kit.chats(110))
    assert all(f"dirty.jsonl:{11 * at + 11}: " in result.output for at in range(len(BAD_LINES)))
    result = call("clean", "dirty.jsonl", *MODEL, "-o", "clean.jsonl", "--overwrite", "--json", "--no-excerpts")
    assert len(json.loads(result.stdout)["rejected"]) == len(BAD_LINES) - 1 and "asistant" not in result.output


@pytest.mark.parametrize(
    ("out", "says"),
    [("dirty.jsonl", "is an input"), ("link.jsonl", "is an input"), ("a.csv", ".jsonl"), ("no/a.jsonl", "no such")],
)
def test_the_command_never_overwrites_its_input(out, says):
    before = Path(dirty_file()).read_bytes()
    Path("link.jsonl").symlink_to("dirty.jsonl")
    result = call("clean", "dirty.jsonl", *MODEL, "-o", out, "--overwrite")
    assert result.exit_code == 2 and says in result.output and Path("dirty.jsonl").read_bytes() == before


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(
    ("stray", "good"),
    [
        ({"prompt": "Why?", "completion": "So."}, kit.chats()),
        ({"input_ids": [5, 6]}, kit.chats()),
        ({"prompt": "Why?", "chosen": "So.", "rejected": "No."}, kit.kto_rows()),
    ],
)
def test_a_first_row_of_another_layout_is_the_only_one_left_out(stray, good, as_table):
    rows = [stray, *good]
    if as_table:
        rows = kit.table([{**dict.fromkeys([*stray, *good[0]]), **one} for one in rows])
    assert list(clean(rows, TOK).rejected) == [0]


def test_a_first_row_of_plain_text_does_not_cost_the_chats():
    chats = [{"prompt": [user(q)], "completion": [assistant(a)]} for q, a, _ in facts()]
    assert clean([{"prompt": "Why?", "completion": "So."}, *chats], TOK).rejected == {0: "rows-rejected"}


def test_labels_that_are_mostly_missing_do_not_change_the_task():
    rows = kit.kto_rows(label=lambda at: at % 2 == 0 if at < 8 else None)
    assert clean(rows, TOK).rejected == dict.fromkeys(range(8, 24), "null-cells")


@pytest.mark.parametrize("holder", ["prompt", "completion"])
def test_a_repeated_prompt_is_cut_off_and_its_system_turn_stays(holder):
    system = {"role": "system", "content": "Be brief."}
    row = {"prompt": [user("Why?")], "completion": [user("Why?"), assistant("So.")]}
    row[holder] = [system, *row[holder]]
    assert clean([row], TOK).dataset[0] == {"prompt": [system, user("Why?")], "completion": [assistant("So.")]}


@kit.needs("new")
def test_function_calling_under_its_older_names_becomes_tool_calling():
    call, schema = {"name": "locate", "arguments": '{"ship": 7}'}, TOOLS[0]["function"]
    turns = [{"role": "assistant", "content": None, "function_call": call}, {"role": "function", "content": "At sea"}]
    row = {"messages": [user("Where?"), *turns, assistant("Out.")], "functions": [schema]}
    (cleaned,) = clean([row], kit.tokenizer(chat_template=WITH_TOOLS)).dataset
    assert cleaned["messages"][1]["tool_calls"][0]["function"] == {"name": "locate", "arguments": {"ship": 7}}
    assert (cleaned["messages"][2]["role"], cleaned["tools"]) == ("tool", TOOLS[:1])


@kit.needs("mid")
def test_a_question_beside_bare_answers_becomes_their_prompt():
    rows = bare_pairs()
    assert "the column question" in audit_data(rows, TOK).warnings[0].cause
    assert clean(rows, TOK).dataset[0]["prompt"] == [user(rows[0]["question"])]


@kit.needs("mid")
@pytest.mark.parametrize("side", [lambda q, a: f"{q}\n{a}", lambda q, a: [user(q), assistant(a)]])
def test_a_question_that_the_sides_hold_is_left_alone(side):
    assert not audit_data(bare_pairs(side), TOK).findings


@kit.needs("mid")
def test_a_text_column_takes_the_eos_token_of_a_completion_until_it_is_cleaned():
    rows = [{"prompt": q, "completion": f" {a}", "text": b} for q, a, b in facts()]
    assert "EOS token after the column text" in audit_data(rows, TOK).warnings[0].cause
    before, after = (kit.sft(None, data).train_dataset[0]["input_ids"][-1] for data in (rows, clean(rows, TOK).dataset))
    assert before != after == TOK.eos_token_id
    assert not audit_data([{**one, "completion": one["completion"] + TOK.eos_token} for one in rows], TOK).findings


def test_a_tool_call_that_is_broken_json_is_left_out():
    rows = tool_chats(json.dumps)
    rows[3]["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"ship": 70'
    rows[4]["messages"][1]["tool_calls"][0]["function"]["arguments"] = "print(ship)"
    rows[5]["messages"][1] = {"from": "function_call", "value": '{"name": "loc'}
    reasons = {one.row: one.reason for one in clean(rows, TOK).rejections}
    assert list(reasons) == [3, 5] and "tool call" in reasons[3] and "function_call" in reasons[5]


@kit.needs("mid")
def test_a_pair_that_shares_no_first_turn_is_left_out():
    rows = [
        {"chosen": [kit.user(q), kit.assistant(a)], "rejected": [kit.user(q), kit.assistant(b)]}
        for q, a, b in kit.facts()
    ]
    rows[3]["chosen"].insert(0, {"role": "system", "content": "Answer as a pilot would."})
    assert kit.codes(audit_data(rows, kit.tokenizer()).findings) == ["rows-rejected"]
    cleaned = clean(rows, kit.tokenizer())
    assert cleaned.rejected == {3: "rows-rejected"}
    assert cleaned.report.ok


def test_the_command_converts_a_file_from_its_encoding():
    rows = [{"prompt": f"{q} Café?", "completion": a} for q, a, _ in facts()]
    call("clean", saved("a.csv", as_csv(rows).encode("cp1252")), *MODEL, "--encoding", "cp1252", "-o", "clean.jsonl")
    assert Path("clean.jsonl").read_text(encoding="utf-8") == as_lines(rows, ensure_ascii=False)
