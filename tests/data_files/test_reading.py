"""audit_data: layouts, the ways in which files are saved, and agreement with TRL."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
from functools import partial
from pathlib import Path

import datasets
import pyarrow
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from tests import kit
from tests.kit import assistant, facts, user
from trainguard import audit_data
from trainguard.core.paths import UnreadableInput
from trainguard.data_files import json_rows, limits
from trainguard.data_files.data_file import read_data
from trainguard.data_files.layouts import KNOWN_COLUMNS
from trainguard.data_files.records import Records
from trainguard.data_files.settings import DataSettings

TOK = kit.tokenizer()
KTO_ROWS = [{**one, "completion": one["completion"] + ' "Café"; 船,\nend'} for one in kit.kto_rows()]


def as_lines(rows, **options):
    return "".join(json.dumps(one, **options) + "\n" for one in rows)


def as_csv(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def sequences(data, **settings):
    with read_data(DataSettings(TOK, **settings), data) as file:
        rows = file.rows
        return [
            (one.ids.values.tolist(), one.labels and one.labels.values.tolist())
            for one in map(rows.fetch, range(len(rows)))
        ]


FORMS = {
    "clean.jsonl": (lambda: as_lines(KTO_ROWS), None),
    "lines.json": (lambda: as_lines(KTO_ROWS), None),
    "array.json": (lambda: json.dumps(KTO_ROWS, indent=2), None),
    "pretty.jsonl": (lambda: as_lines(KTO_ROWS, indent=1), None),
    "bom-crlf-blank.jsonl": (lambda: "\ufeff" + as_lines(KTO_ROWS, ensure_ascii=False).replace("\n", "\r\n\r\n"), None),
    "packed.jsonl.gz": (lambda: gzip.compress(as_lines(KTO_ROWS).encode()), None),
    "packed-unnamed.jsonl": (lambda: gzip.compress(as_lines(KTO_ROWS).encode()), None),
    "packed.jsonl.zst": (lambda: pyarrow.compress(as_lines(KTO_ROWS).encode(), "zstd", asbytes=True), None),
    "packed.csv.bz2": (lambda: bz2.compress(as_csv(KTO_ROWS).encode()), None),
    "packed.tsv.xz": (lambda: lzma.compress(as_csv(KTO_ROWS, delimiter="\t").encode()), None),
    "lines.txt": (lambda: as_lines(KTO_ROWS), None),
    "spreadsheet.txt": (lambda: as_csv(KTO_ROWS, delimiter="\t").encode("utf-16"), "UTF-16"),
    "wide-no-bom.csv": (lambda: as_csv(KTO_ROWS).encode("utf-16-le"), "UTF-16"),
    "wide.jsonl": (lambda: as_lines(KTO_ROWS, ensure_ascii=False).encode("utf-16"), "UTF-16"),
    "wide-no-bom.jsonl": (lambda: as_lines(KTO_ROWS).encode("utf-16-be"), "UTF-16"),
    "wrapped.json": (lambda: json.dumps({"version": 1, "data": KTO_ROWS}), 'field="data"'),
    "words.jsonl": (
        lambda: as_lines({**one, "label": str(one["label"]).upper()} for one in KTO_ROWS),
        "label holds strings",
    ),
    "clean.csv": (lambda: as_csv(KTO_ROWS), None),
    "excel.csv": (
        lambda: "\ufeff" + as_csv(KTO_ROWS).replace("True", "TRUE").replace("False", "FALSE").replace("\n", "\r\n"),
        None,
    ),
    "tabs.tsv": (lambda: as_csv(KTO_ROWS, delimiter="\t"), None),
    "semicolons.csv": (lambda: as_csv(KTO_ROWS, delimiter=";"), "sep=';'"),
    "title.csv": (lambda: "Votes on each prompt, March\n\n" + as_csv(KTO_ROWS), "skiprows=2"),
    "names.csv": (
        lambda: as_csv(KTO_ROWS).replace("prompt,completion,label", "Prompt ,COMPLETION, Label"),
        "was read as prompt",
    ),
    "empty-rows.csv": (lambda: as_csv(KTO_ROWS) + ",,\n\n", "rows of empty cells"),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_way_of_saving_gives_the_same_rows(name):
    write, note = FORMS[name]
    assert sequences(saved(name, write())) == sequences(KTO_ROWS)
    report = audit_data(name, TOK)
    assert "12 desirable, 12 undesirable" in str(report)
    assert [note in str(finding) and finding.severity == "info" for finding in report.findings] == [True] * bool(note)


@pytest.mark.parametrize(("name", "write"), [("a.csv", as_csv), ("a.jsonl", partial(as_lines, ensure_ascii=False))])
def test_another_encoding_is_read_once_it_is_named(name, write):
    rows = [{"prompt": f"{q} Café, 5 €?", "completion": a} for q, a, _ in facts()]
    with pytest.raises(UnreadableInput, match="byte 0xe9 is not UTF-8; name the encoding with --encoding"):
        audit_data(saved(name, write(rows).encode("cp1252")), TOK)
    assert sequences(name, encoding="windows-1252") == sequences(rows)
    assert 'encoding="cp1252"' in audit_data(name, TOK, encoding="cp1252").findings[0].fix
    assert cells(saved(name, write(rows).encode("utf-8-sig")), encoding="utf8") == rows


@pytest.mark.parametrize(("encoding", "says"), [("ascii", "byte 0xc3 .*--encoding"), ("excel", "no text encoding")])
def test_a_wrong_encoding_is_refused(encoding, says):
    with pytest.raises(ValueError, match=says):
        audit_data(saved("a.csv", as_csv(KTO_ROWS)), TOK, encoding=encoding)


def test_parquet_saved_datasets_folders_and_several_files():
    table, expected = kit.table(KTO_ROWS), sequences(KTO_ROWS)
    table.to_parquet("kto.parquet")
    datasets.DatasetDict(test=table.select([0]), train=table).save_to_disk("saved")
    halves = [saved("parts/a.jsonl", as_lines(KTO_ROWS[:9])), saved("parts/b.csv", as_csv(KTO_ROWS[9:]))]
    for data in ("kto.parquet", "saved", "parts", "parts/*", halves, table, table.to_iterable_dataset()):
        assert sequences(data) == expected


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b",}\n', "a.jsonl:2: the row is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "a.jsonl:3: the row is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "caf\xe9"}'.encode("cp1252"), "a.jsonl:2: byte 0xe9 is not UTF-8"),
        ("a.jsonl", '{"text": "\\ud83d"}', "a.jsonl:1: the row holds half of a surrogate"),
        ("a.jsonl", '{"text": "a"}\n"b"', "a.jsonl:2: a row must be a JSON object"),
        ("a.jsonl", '{"text": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "nested more than 64"),
        ("a.json", '[{"text": "a"},\n', "ends before the array"),
        ("a.csv", 'text,id\na,1\n"b,2\nc,3\n', "a.csv:3: a quote is not closed"),
        ("a.csv", "text,id\na,1\nb, c,2\n", "a.csv:3: 3 cells under a header of 2"),
        ("a.csv", "text,Text\na,b\n", "names a column twice"),
        ("a.csv", b"PK\x03\x04rest", "Excel"),
        ("a.jsonl.gz", gzip.compress(as_lines(KTO_ROWS).encode(), mtime=0)[:-30], "damaged or cut short"),
        ("a.jsonl.zst", pyarrow.compress(as_lines(KTO_ROWS).encode(), "zstd", asbytes=True)[:-30], "cut short"),
        ("a.jsonl.xz", lzma.compress(b"{}")[:20] + b"damage" * 9, "damaged or cut short"),
        ("a.csv", "text\ncafe\ncaf\xe9\n".encode("cp1252"), "a.csv:3: byte 0xe9 is not UTF-8"),
        ("a.txt", "cafe\ncaf\xe9\n".encode("cp1252"), "a.txt:2: byte 0xe9 is not UTF-8"),
        ("a.csv", bytes(64), "a binary file"),
        ("a.parquet", b"PAR1broken", "damaged or cut short"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_broken_file_is_refused_with_its_line(name, content, says):
    with pytest.raises(UnreadableInput) as caught:
        audit_data(saved(name, content), TOK)
    assert says in str(caught.value)


@pytest.mark.parametrize("start", ['{"text": "', "text\n"])
def test_an_endless_row_is_refused_at_the_limit(start):
    with pytest.raises(UnreadableInput, match="longer than the limit"):
        audit_data(saved("a.gz", gzip.compress(start.encode() + b"a" * 2 * limits.MAX_ROW_CHARACTERS, 1)), TOK)


cell = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=20).map(lambda text: "x" + text)
random_rows = st.lists(st.fixed_dictionaries({"prompt": cell, "completion": cell}), min_size=1, max_size=6)


@given(random_rows, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(",;\t"), st.integers(1, 40))
def test_parsers_give_back_what_was_written(rows, encoding, separator, block):
    texts = {
        "a.jsonl": as_lines(rows, ensure_ascii=False),
        "a.json": json.dumps(rows, indent=1),
        "a.csv": as_csv(rows, delimiter=separator),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", block)
        read = {
            name: list(Records({"prompt", "completion"}).read(saved(name, text.encode(encoding))))
            for name, text in texts.items()
        }
    assert [[record.cells for record in records] for records in read.values()] == [rows] * 3
    assert [record.number for record in read["a.jsonl"]] == list(range(1, len(rows) + 1))


@given(
    st.sampled_from(["a.json", "a.csv"]), st.one_of(st.binary(max_size=60), st.text('{}[]",:\n\\ text1', max_size=40))
)
def test_noise_gives_rows_or_a_clear_error(name, content):
    try:
        assert all(isinstance(record.cells, dict) for record in Records({"text"}).read(saved(name, content)))
    except UnreadableInput as error:
        assert name in str(error)


def cells(data, **options):
    return [record.cells for record in Records(KNOWN_COLUMNS, **options).read(data)]


@pytest.mark.parametrize(
    ("above", "rows"),
    [
        ("", [{"prompt": "A table", "completion": "Here:\n| Instruction | Input | Output |\n|---|---|---|"}]),
        ("", [{"question": "A file", "answer": "Here:\nprompt,completion\na,b"}]),
        ("", [{"question": "What does a .txt file hold?", "answer": "text"}]),
        ("Export, March\n", [{"prompt": "a", "completion": "b"}]),
        ("Export, March\n\n", [{"id": "1", "text": "a"}]),
        ("Exported,2024-03-01\n", [{"id": "1", "text": "a"}]),
        ("Notes,\n", [{"id": "1", "text": "a"}]),
        ("Notes\n", [{"text": "a"}]),
    ],
)
def test_the_header_is_told_from_a_title_and_from_a_row(above, rows):
    assert cells(saved("a.csv", above + as_csv(rows))) == rows


@pytest.mark.parametrize("first", ["History", '{"a": 1} is an object.', "[] is empty"])
def test_a_txt_file_is_text_whatever_its_first_line(first):
    assert cells(saved("a.txt", f"{first}\nOne, two.\n")) == [{"text": first}, {"text": "One, two."}]


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_file, pyarrow.ipc.new_stream])
def test_both_arrow_formats_are_read(writer):
    table = pyarrow.Table.from_pylist(KTO_ROWS)
    with writer("a.arrow", table.schema) as file:
        file.write_table(table)
    assert cells("a.arrow") == KTO_ROWS


def test_a_compressed_pipe_is_read():
    output, entry = os.pipe()
    os.write(entry, gzip.compress(as_lines(KTO_ROWS).encode()))
    os.close(entry)
    assert cells(f"/dev/fd/{output}") == KTO_ROWS
    os.close(output)


@pytest.mark.parametrize(
    ("names", "split", "read"),
    [
        ("0.jsonl 1.jsonl.gz more/2.jsonl LICENSE.txt README.md .old/3.jsonl", None, "0.jsonl 1.jsonl.gz more/2.jsonl"),
        ("train.jsonl test.jsonl", None, "train.jsonl"),
        ("train.jsonl test.jsonl", "test", "test.jsonl"),
        ("train/0.jsonl dev/0.jsonl", "validation", "dev/0.jsonl"),
        ("data/train-00000-of-00001.jsonl data/test-00000-of-00001.jsonl", None, "data/train-00000-of-00001.jsonl"),
        ("dev.jsonl test.jsonl", None, "dev.jsonl test.jsonl"),
        ("rows.jsonl train.py", None, "rows.jsonl"),
        ("notes.txt", None, "notes.txt"),
    ],
)
@pytest.mark.parametrize("folder", ["folder", ".hidden/run [1]"])
def test_a_folder_gives_the_files_of_one_split(folder, names, split, read):
    for name in names.split():
        saved(f"{folder}/{name}", as_lines([{"text": name}]))
    records = Records({"text"}, split=split)
    paths = records.local_paths(folder)
    assert paths == [Path(folder, name) for name in read.split()] and not records.paths
    assert [record.cells["text"] for record in records.read(folder)] == read.split() and records.paths == paths


def test_a_file_in_no_split_is_read_and_named_and_a_missing_split_is_refused():
    for name in ("train", "extra"):
        saved(f"folder/{name}.jsonl", as_lines(KTO_ROWS))
    report = audit_data("folder", TOK)
    assert report.figures["rows"] == 48 and "splits leave out extra.jsonl" in str(report)
    with pytest.raises(UnreadableInput, match="there is no split 'test'; the splits are train"):
        cells("folder", split="test")


def test_rows_in_memory_and_hub_names_have_no_local_paths():
    assert Records(()).local_paths(KTO_ROWS) == Records(()).local_paths("owner/name") == []


BROKEN_LINES = {
    b'{"text": "b",}': "not valid JSON",
    b'{"text": "cut': "not valid JSON",
    b'{"text": "b"': "not valid JSON",
    b'{"text":': "not valid JSON",
    b'{"messages": [': "not valid JSON",
    b"{": "not valid JSON",
    b'"text": "b"}': "text follows its end",
    b'{"id": 1}, "text": "b"}': "text follows its end",
    b"[INFO] saved": "not valid JSON",
    b"# a comment": "does not start with {",
    b"[1, 2]": "must be a JSON object",
    b'{"text": "b", "text": "c"}': "'text'",
    b"null": "must be a JSON object",
    b'{"text": "caf\xe9"}': "byte 0xe9 is not UTF-8",
    b'{"text": "\\ud83d"}': "half of a surrogate",
    b'{"text": ' + b"[" * 70 + b"]" * 70 + b"}": "nested more than 64",
    b'{"text": ' + b"[" * 5000: "nested more than 64",
}


@pytest.mark.parametrize("block", [3, 1 << 18])
@pytest.mark.parametrize("broken", BROKEN_LINES, ids=lambda line: repr(line[:16]))
def test_a_broken_line_costs_only_itself(broken, block, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", block)
    good = b'{"text": "a"}'
    name = saved("a.jsonl", b"\n".join([broken, good, broken, good, good, broken]))
    records = list(Records({"text"}, keeps_going=True).read(name))
    assert [(one.number, one.cells) for one in records if not one.broken] == [(n, {"text": "a"}) for n in (2, 4, 5)]
    assert [(one.number, one.cells) for one in records if BROKEN_LINES[broken] in one.broken] == [
        (number, {}) for number in (1, 3, 6)
    ]


@given(st.lists(st.integers(1, 70), min_size=1, max_size=6))
def test_lines_that_are_cut_anywhere_swallow_no_whole_line(lengths):
    row = {"messages": [user("a"), {"n": 1}]}
    written = [json.dumps(row)[:length] for length in lengths]
    records = Records((), keeps_going=True).read(saved("a.jsonl", "\n".join(written) + "\n"))
    assert [(one.number, one.cells, not one.broken) for one in records] == [
        (number, row, True) if line == json.dumps(row) else (number, {}, False)
        for number, line in enumerate(written, 1)
    ]


def test_a_broken_csv_row_costs_only_itself():
    name = saved("a.csv", b'text,id\n"a\nb",1\nc, d,2\ne\ncaf\xe9,4\nf,5\n')
    records = list(Records({"text"}, keeps_going=True).read(name))
    assert [(one.number, one.cells.get("text"), one.broken[:9]) for one in records] == [
        (2, "a\nb", ""),
        (4, None, "3 cells u"),
        (5, None, "1 cells u"),
        (6, None, "byte 0xe9"),
        (7, "f", ""),
    ]
    assert all(one.is_from_table for one in records)
    assert not next(Records(()).read(saved("json.csv", '{"text": "a"}'))).is_from_table


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '[\n{"text": "a",},\n{"text": "b"}\n]'),
        ("a.json", '{"data": [{"text": "a",}, {"text": "b"}]}'),
        ("a.json", '{"data": [\n {"text": "a"},\n {"text": b}\n]}'),
        ("a.jsonl", '{\n "text": "a",\n}\n{\n "text": "b"\n}'),
        ("a.csv", 'text,id\n"a,1\nb,2\n'),
        ("a.jsonl.gz", gzip.compress(as_lines(KTO_ROWS).encode(), mtime=0)[:-30]),
    ],
    ids=range(6),
)
def test_damage_that_hides_where_rows_end_is_always_refused(name, content):
    with pytest.raises(UnreadableInput, match=name):
        cells(saved(name, content), keeps_going=True)


LAYOUTS = {
    "text": lambda q, a, b, is_good: {"text": f"{q} {a}"},
    "messages": lambda q, a, b, is_good: {"messages": json.dumps([user(q), assistant(a)])},
    "prompts and completions": lambda q, a, b, is_good: {"prompt": q, "completion": f" {a}" if is_good else len(q)},
    "Alpaca": lambda q, a, b, is_good: {"instruction": q, "input": "" if is_good else b, "output": a},
    "ShareGPT": lambda q, a, b, is_good: {
        "conversations": sharegpt(("human", q), ("function_call", '{"name": "eta"}'), ("observation", b), ("gpt", a)),
        "tools": "[]",
    },
    "preference pairs": lambda q, a, b, is_good: {"prompt": q, "chosen": " " + a, "rejected": " " + b},
    "ShareGPT preference pairs": lambda q, a, b, is_good: {
        "conversations": sharegpt(("human", q)),
        "chosen": sharegpt(("gpt", a))[0],
        "rejected": sharegpt(("gpt", b))[0],
    },
    "preference pairs with no prompt column": lambda q, a, b, is_good: {
        "chosen": [user(q), assistant(a)],
        "rejected": [user(q), assistant(b)],
    },
    "KTO labels on messages": lambda q, a, b, is_good: {"messages": [user(q), assistant(a)], "label": is_good},
    "pre-tokenized rows": lambda q, a, b, is_good: kit.chat_row(TOK, q, a),
    "prompts": lambda q, a, b, is_good: {"prompt": [user(q)]},
}


def in_layout(name):
    return [LAYOUTS[name](*one, index % 2 == 0) for index, one in enumerate(facts())]


@pytest.mark.parametrize("name", [name for name in LAYOUTS if kit.has_stack("mid") or "no prompt column" not in name])
def test_each_layout_is_detected_and_quiet(name):
    report = audit_data(in_layout(name), TOK, max_length=256)
    assert report.summary[0].startswith(f"read as {name}, for") and report.figures["rows"] == 24
    assert set(kit.codes(report.findings)) <= {"layout-needs-converting"} and not report.crashed


@pytest.mark.parametrize(
    "name", ["messages", "Alpaca", "ShareGPT", "KTO labels on messages", "ShareGPT preference pairs"]
)
def test_a_limit_that_cuts_off_every_answer_is_an_error_with_the_limit_that_fits(name):
    (finding,) = audit_data(in_layout(name), TOK, max_length=8).errors
    longest = max(len(ids) for ids, _ in sequences(in_layout(name)))
    assert finding.code == "answers-truncated-away" and f"set max_length={longest}," in finding.fix


def test_a_limit_inside_a_trained_system_prompt_gives_one_finding():
    rows = [{"messages": [{"role": "system", "content": kit.FILLER}, *one["messages"]]} for one in kit.chats()]
    assert kit.codes(audit_data(rows, TOK, max_length=12).findings) == ["answers-truncated-away"]


def test_a_limit_that_takes_some_answers_and_the_end_of_the_others_gives_one_finding():
    long_questions = [{"messages": [user(f"{n} {kit.FILLER * 2}"), assistant("So.")]} for n in range(12)]
    long_answers = [{"messages": [user(f"{n}?"), assistant(f"{n} {kit.FILLER * 2}")]} for n in range(12)]
    (finding,) = audit_data(long_questions + long_answers, TOK, max_length=32).findings
    assert (finding.code, finding.severity, finding.rows) == ("answers-truncated-away", "warning", tuple(range(12)))


def test_findings_point_to_file_and_line():
    rows = kit.pairs()
    rows[20]["chosen"] = None
    (finding,) = audit_data(
        [saved("a.jsonl", as_lines(rows[:12])), saved("b.jsonl", "\n\n" + as_lines(rows[12:]))], TOK
    ).errors
    assert (finding.code, finding.rows, finding.places) == ("null-cells", (20,), ("b.jsonl:11",))


def test_a_key_that_the_first_row_lacks_does_not_change_the_layout():
    first = {name: value for name, value in KTO_ROWS[0].items() if name != "label"}
    (finding,) = audit_data([first, *KTO_ROWS[1:]], TOK).errors
    assert (finding.message, finding.rows) == ("label is None in 1 of 24 rows (4%)", (0,))


def test_column_mapping_markers_eval_data_and_the_models_config():
    rows = [{"Question": q, "answer": " " + a} for q, a, _ in facts()]
    assert "--column prompt=Question --column completion=answer" in audit_data(rows, TOK).errors[0].fix
    assert audit_data(rows, TOK, columns={"prompt": "Question", "completion": "answer"}).ok
    assert kit.codes(audit_data(kit.chats(), TOK, response_marker="[/INST]").findings) == ["marker-never-matches"]
    assert kit.codes(audit_data(kit.chats(), TOK, eval_data=kit.chats()[:6]).findings) == ["eval-rows-in-train"]
    assert kit.codes(audit_data(kit.chats(), TOK, model=kit.gpt2(TOK, n_positions=24).config).findings) == [
        "position-overflow"
    ]
    assert kit.codes(audit_data([], TOK).findings) == ["dataset-empty"]


def collated(trainer):
    """Each prepared row by itself, as (ids, labels)."""
    for row in trainer.train_dataset:
        batch = trainer.data_collator([row])
        labels = batch["labels"] if "labels" in batch else batch["input_ids"].where(batch["completion_mask"] == 1, -100)
        yield from (
            (ids[kept == 1].tolist(), ends[kept == 1].tolist())
            for ids, ends, kept in zip(batch["input_ids"], labels, batch["attention_mask"], strict=True)
        )


TAGGED = kit.CHATML.replace(
    "{{ m['content'] }}<|im_end|>\n",
    "{% if m['role'] == 'assistant' %}{% generation %}{{ m['content'] }}<|im_end|>\n{% endgeneration "
    "%}{% else %}{{ m['content'] }}<|im_end|>\n{% endif %}",
)


def with_masks(name):
    rows = kit.chat_rows(TOK)
    return [{"input_ids": one["input_ids"], name: [int(label >= 0) for label in one["labels"]]} for one in rows]


SFT_ROWS = {
    "text": lambda: in_layout("text"),
    "completion": lambda: [{"prompt": q + " Answer:", "completion": f'"{a}"'} for q, a, _ in facts()],
    "chat completion": lambda: [
        {"prompt": [user("Hi"), assistant("Hi")], "completion": [user(q), assistant(a)]} for q, a, _ in facts()
    ],
    "messages": kit.chats,
    "labels": lambda: kit.chat_rows(TOK),
    "assistant_masks": lambda: with_masks("assistant_masks"),
    "completion_mask": lambda: with_masks("completion_mask"),
    "completion_mask and texts": lambda: [
        {**one, "prompt": "Why?", "completion": "So."} for one in with_masks("completion_mask")
    ],
    "attention_mask": lambda: with_masks("attention_mask"),
}


@kit.needs("new")
@pytest.mark.parametrize("limit", [256, 26])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in SFT_ROWS),
        ("completion", {"completion_only_loss": False}),
        ("completion_mask", {"completion_only_loss": True}),
        ("messages", {"assistant_only_loss": True}),
        ("messages", {"completion_only_loss": True}),
        ("chat completion", {"assistant_only_loss": True}),
        ("chat completion", {"assistant_only_loss": True, "completion_only_loss": False}),
    ],
    ids=str,
)
def test_tokens_and_labels_equal_those_of_an_sft_trainer(name, settings, limit):
    rows, limit = SFT_ROWS[name](), limit + 24 * (name == "chat completion")
    ours = [one for one in sequences(rows, max_length=limit, **settings) if max(one[1]) >= 0]
    trainer = kit.sft(None, rows, tok=kit.tokenizer(chat_template=TAGGED), max_length=limit, **settings)
    assert ours and ours == list(collated(trainer))


@kit.needs("new")
@pytest.mark.parametrize("limit", [256, 26])
@pytest.mark.parametrize(
    ("build", "rows"),
    [(kit.kto, kit.kto_rows()), (kit.dpo, kit.pairs()), (kit.dpo, in_layout("preference pairs with no prompt column"))],
    ids=["kto", "dpo", "implicit dpo"],
)
def test_tokens_and_masks_equal_those_of_a_preference_trainer(build, rows, limit):
    ours = [one for one in sequences(rows, max_length=limit) if max(one[1]) >= 0]
    assert ours and sorted(ours) == sorted(collated(build(None, rows, max_length=limit)))


@pytest.mark.parametrize(("rows", "says"), [(in_layout("text"), "needs messages"), (kit.pairs(), "not for dpo")])
def test_assistant_only_loss_is_refused_where_the_trainer_has_no_use_for_it(rows, says):
    with pytest.raises(ValueError, match=says):
        audit_data(rows, TOK, assistant_only_loss=True)


def test_an_answer_that_spells_out_messages_stays_text():
    rows = [{"prompt": q, "completion": json.dumps([assistant(a)])} for q, a, _ in facts()]
    assert TOK.decode(sequences(rows)[0][0]) == rows[0]["prompt"] + rows[0]["completion"] + TOK.eos_token


def test_a_column_with_the_exact_name_wins():
    assert sequences([{"text": q, "Text": a} for q, a, _ in facts()]) == sequences([{"text": q} for q, _, _ in facts()])


def encoder_folder(config):
    """Its tokenizer opens each text with a [CLS] token."""
    tok = kit.tokenizer(chat_template=None, cls_token="<|bos|>")
    opening = [("<|bos|>", tok.cls_token_id)]
    tok.backend_tokenizer.post_processor = TemplateProcessing("<|bos|> $A", special_tokens=opening)
    tok.save_pretrained("encoder")
    if config is not None:
        config(vocab_size=len(tok)).save_pretrained("encoder")
    return "encoder"


@pytest.mark.parametrize("config", [hf.BertConfig, hf.DistilBertConfig, None])
def test_an_encoder_is_not_taken_to_write_the_texts(config):
    rows = [{"Text": q, "Category": "ab"[at % 2]} for at, (q, _, _) in enumerate(facts())]
    name, model = saved("a.csv", as_csv(rows, delimiter=";")), encoder_folder(config)
    with pytest.raises(UnreadableInput, match=r"--column label=Category.*--task sft"):
        audit_data(name, model)
    assert audit_data(name, model, columns={"label": "Category"}).summary[0].endswith("for classification")
    assert audit_data(name, model, task="sft").summary[0] == "read as text, for sft"
    assert audit_data(kit.pairs(), model).summary[0].endswith("for reward")
    (unknown,) = audit_data([{"Review": one["Text"], "Topic": one["Category"]} for one in rows], model).errors
    assert "--column text=Review --column label=Topic" in unknown.fix


def test_a_causal_model_trains_on_texts_whatever_stands_beside_them():
    rows = [{"text": q, "source": "log"} for q, _, _ in facts()]
    for model in (TOK, encoder_folder(hf.GPT2Config)):
        assert audit_data(rows, model).summary[0] == "read as text, for sft"
