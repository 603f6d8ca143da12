"""The invariant of clean: each row is kept or listed, and each filled cell of a kept row arrives."""

import csv
import json
import random
from collections.abc import Mapping
from itertools import count, product

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import kit
from tests.data_files.test_reading import as_csv, as_lines, cells, saved
from trainguard import TrainGuardError, audit_data, clean
from trainguard.data_files.layouts import LAYOUTS

TOK = kit.tokenizer()
ROWS = 70
FORMS = ["jsonl", "json", "csv", "tsv", "parquet", "dataset", "list"]
# Columns that a trainer reads, other spellings of those, the names that clean gives, and plain metadata.
NAMES = [
    *("prompt", "text", "label", "labels", "completion", "messages", "input", "system", "instruction", "input_ids"),
    *("Prompt", "TEXT", "Label ", "kto_tag", "original_prompt", "original_text", "original_label", "id", "Unnamed: 0"),
]
CODES = ["007", "1.10", "1e5", "12", "TRUE", "NA", " padded ", "2020-01-01", '{"a": 1}', 'a,"b";\tc\nd']
SCALARS = [*CODES, 0, -1, 2**53 + 1, 2**63 - 1, 0.0, 2.5, 3, True, False, None]
VALUES = [*SCALARS, [], [1, "1"], [0.5, 2**53 + 1], {}, {"a": 1}, {"a": "1", "b": [True, 2]}, 10**30, float("inf")]


class Maker:
    """Rows in which every text is unique, so that it can be sought in the result."""

    def __init__(self, layout, form):
        self.layout, self.is_typed = layout, form in ("csv", "tsv", "parquet", "dataset") or not kit.has_stack("new")
        self.is_text = form in ("csv", "tsv")
        self.random, self._numbers = random.Random(f"{layout.columns} {form}"), count()
        self.is_chat = self.random.random() < 0.5 or bool({"messages", "conversations"} & set(layout.columns))
        # A table has all its columns from its first row on, and those of another layout would change its own.
        spare = ["original_prompt", "original_text", "id", "Unnamed: 0"] if self.is_typed else NAMES
        self.extras = {name: self.random.choice(SCALARS[:-1]) for name in self.random.sample(spare, 4)}

    def word(self):
        return f"w{next(self._numbers)}x"

    def turn(self, role, column):
        keys = {"role": role, "content": self.word()}
        if column == "conversations":
            keys = {"from": {"user": "human", "assistant": "gpt"}[role], "value": self.word()}
        more = ["Source-ID"] if self.is_typed else self.random.sample(["name", "Source-ID", "source_id", "value"], 2)
        return {**{key: self.word() for key in more}, **keys}

    def cell(self, column, number):
        columns = self.layout.columns
        if column == "label":
            return number % 2 == 0 if self.layout.tasks == ("kto",) else ["1.1", "1.10", "1.2"][number % 3]
        if column == "input_ids":
            return [100 + number, 7, 8]
        if column in ("messages", "conversations"):
            return [self.turn(role, column) for role in ("user", "assistant")[: 1 if "chosen" in columns else 2]]
        if self.is_chat and "instruction" not in columns and column in ("prompt", "completion", "chosen", "rejected"):
            opening = [kit.user(f"Why {number}?")] if columns == ("chosen", "rejected") else []
            return [*opening, self.turn("user" if column == "prompt" else "assistant", column)]
        return self.word() + self.random.choice(["", " "])

    def row(self, number):
        row = {column: self.cell(column, number) for column in self.layout.columns}
        if self.random.random() < 0.1:
            row[self.random.choice(self.layout.columns)] = None
        for name, usual in self.extras.items():
            if name not in row and self.is_typed:
                row[name] = self.random.choice(CODES) if self.is_text else usual
        if not self.is_typed:
            # The layout is found in the first 64 rows, so any column may come after those.
            for name in self.random.sample(NAMES, 5) if number >= 64 else ["id"]:
                row.setdefault(name, self.random.choice([self.word(), self.random.choice(VALUES)]))
        return row


def given_as(form, rows):
    if form in ("csv", "tsv"):
        with open(name := f"rows.{form}", "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter="," if form == "csv" else "\t")
            writer.writerow(rows[0])
            writer.writerows(
                [json.dumps(one) if isinstance(one, list) else one for one in row.values()] for row in rows
            )
        return name
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
        return "rows.parquet"
    if form in ("jsonl", "json"):
        return saved(f"rows.{form}", as_lines(rows) if form == "jsonl" else json.dumps({"data": rows}))
    return datasets.Dataset.from_list(rows) if form == "dataset" else rows


def leaves(value):
    if isinstance(value, Mapping | list):
        return [leaf for item in (value.values() if isinstance(value, Mapping) else value) for leaf in leaves(item)]
    return [] if value in (None, "") else [value]


def is_same(given, written):
    """3 may be written as 3.0, and a table holds an integer past 64 bits as its digits. True is not 1."""
    if isinstance(given, list) and isinstance(written, list):
        return len(given) == len(written) and all(map(is_same, given, written))
    if isinstance(given, dict) and isinstance(written, dict):
        return given.keys() == written.keys() and is_same(list(given.values()), list(written.values()))
    is_equal = given == written and isinstance(given, bool) == isinstance(written, bool)
    return is_equal or (given == 10**30 and written == str(given))


def assert_arrives(row, written, layout):
    """`written` has the rows that were made of this one."""
    own = [{key: one.get(key) for key in ("prompt", "completion", "messages", "chosen", "rejected")} for one in written]
    texts = [str(leaf) for leaf in leaves(own)]
    # TRL may split the opening of a pair off in the middle of a word.
    texts += [one["prompt"] + side for one in own if isinstance(one["prompt"], str) for side in leaves(one)]
    for name, cell in row.items():
        names = [name, f"original_{name}", f"original_original_{name}", name.lower().strip()]
        if not leaves(cell) or any(is_same(cell, written[0].get(one)) for one in names):
            continue
        assert name in (*layout.columns, "input", "system", "instruction", "prompt", "Prompt"), (name, row, written)
        wanted = [json.dumps(one) if not isinstance(one, str) else one for one in leaves(cell)]
        assert all(any(one in text for text in texts) for one in wanted if one not in ("human", "gpt")), (row, written)


def each_layout_in_each_form():
    """The quick suite has each layout in one form."""
    for (row, layout), (column, form) in product(enumerate(LAYOUTS), enumerate(FORMS)):
        marks = [] if row % len(FORMS) == column else [pytest.mark.slow]
        yield pytest.param(layout, form, id=f"{'+'.join(layout.columns)}-{form}", marks=marks)


@pytest.mark.parametrize(("layout", "form"), list(each_layout_in_each_form()))
def test_every_cell_arrives_or_its_row_is_listed(layout, form):
    if layout.columns == ("chosen", "rejected") and not kit.has_stack("mid"):
        pytest.skip("this TRL cannot split the prompt off a pair")
    maker = Maker(layout, form)
    rows, task = [maker.row(number) for number in range(ROWS)], maker.random.choice(layout.tasks)
    cleaned = clean(given_as(form, rows), TOK, task=task, show_progress=False)
    assert all(one.reason for one in cleaned.rejections)
    with_gaps = [number for number in range(64) if None in map(rows[number].get, layout.columns)]
    assert [number for number in cleaned.rejected if number < 64] == with_gaps
    kept = [row for number, row in enumerate(rows) if number not in cleaned.rejected]
    each = 2 if task == "kto" and "chosen" in layout.columns else 1
    cleaned.save("clean.jsonl")
    cleaned.save("clean.parquet")
    results = [cells("clean.jsonl"), cells("clean.parquet"), list(cleaned.dataset)]
    if task == "classification":
        for one in (*results[1], *results[2]):
            one["label"] = cleaned.dataset.features["label"].int2str(one["label"])
    for written in results:
        assert len(written) == each * len(kept)
        for number, row in enumerate(kept):
            assert_arrives(row, written[each * number : each * (number + 1)], layout)


def written(data, **options):
    clean(data, TOK, **options).save("clean.jsonl", overwrite=True)
    return cells("clean.jsonl")


def labeled(labels):
    return [{"text": q, "label": label} for (q, _, _), label in zip(kit.facts(len(labels)), labels, strict=True)]


SCORES = [str(number / 8) for number in range(1, 31)]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["1.1", "1.10", "1.2"], ["1.1", "1.10", "1.2"]),
        (["1.10", "1.2", "N/A"] * 4, ["1.10", "1.2", None] * 4),
        (["Maße", "Masse"] * 4, ["Maße", "Masse"] * 4),
        (["01", "1", "10"] * 4, ["01", "1", "10"] * 4),
        (["1", "2", "other"] * 4, ["1", "2", "other"] * 4),
        (["+", "-", "0"] * 4, ["+", "-", "0"] * 4),
        (["None", "mild", "#N/A"] * 4, ["None", "mild", None] * 4),
        (["0", "1.0", "1", "NA", "?"], [0, 1, 1, None, None]),
        (["\uff10", "1", "0"], [0, 1, 0]),
        (["TRUE", "false"] * 4, [True, False] * 4),
        (["4.50", "3.25", ".75", "n.a."], [4.5, 3.25, 0.75, None]),
        ([*SCORES, "#N/A", "#DIV/0!", "pending"], [*map(float, SCORES), None, None, None]),
        ([*SCORES, "0.50"], [*map(float, SCORES), 0.5]),
    ],
    ids=lambda labels: " ".join(map(str, labels[-3:])),
)
def test_the_whole_column_decides_what_a_label_is(labels, expected):
    name = saved("a.csv", as_csv(labeled(labels)))
    missing = tuple(number for number, label in enumerate(expected) if label is None)
    assert [row["label"] for row in written(name)] == [label for label in expected if label is not None]
    assert clean(name, TOK).rejected == dict.fromkeys(missing, "null-cells")
    report = audit_data(name, TOK)
    assert not report.crashed and next((one.rows for one in report.errors if one.code == "null-cells"), ()) == missing


def test_scores_with_a_decimal_comma_are_refused():
    with pytest.raises(ValueError, match="'2,5' may be a score with a decimal comma"):
        clean(saved("a.csv", as_csv(labeled(["3", "2,5", "0,75"]), delimiter=";")), TOK)


def test_nan_from_pandas_is_a_missing_cell():
    assert clean(labeled([0.5, float("nan"), 1.5]), TOK).rejected == {1: "null-cells"}
    (row,) = written([{"instruction": "Why?", "input": float("nan"), "output": "So."}])
    assert row["prompt"] == [kit.user("Why?")]


def test_thumbs_down_as_minus_one_is_false():
    rows = kit.kto_rows(label=lambda at: 7 if at == 23 else -1 if at % 2 else 1)
    assert [row["label"] for row in written(rows)] == [at % 2 == 0 for at in range(23)]
    assert "the label -1 is read as false" in clean(rows, TOK).report.summary
    assert [row["label"] for row in written(rows, ignore=["kto-labels-not-boolean"])] == [one["label"] for one in rows]


@pytest.mark.parametrize("scale", [(-1, 0, 1), (1, 2, 3, 4, 5), (0, 0.5, 1)], ids=str)
def test_kto_labels_on_another_scale_are_refused(scale):
    with pytest.raises(TrainGuardError, match="kto-labels-not-boolean"):
        clean(kit.kto_rows(label=lambda at: scale[at % len(scale)]), TOK)


@kit.needs("mid")
@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_a_late_prompt_is_trained_once(task):
    rows = [{"chosen": f"{q} {a}", "rejected": f"{q} {b}"} for q, a, b in kit.facts(64)]
    rows += [{"prompt": "Why?", "chosen": f"{again} So.", "rejected": f"{again} No."} for again in ("", "Why?")]
    assert [row.get("prompt", "") + row["chosen"] for row in written(rows, task=task)[64:]] == ["Why? So."] * 2


@kit.needs("mid")
def test_a_pair_that_trl_splits_wrongly_stays_whole():
    pair = {"chosen": "Oslo. ", "rejected": "Rome."}
    assert written([pair]) == [{"prompt": "", **pair}]


def test_a_renamed_column_takes_no_name_that_a_later_row_has():
    rows = [{**kit.chats()[0], "prompt": "first"}, {**kit.chats()[1], "original_prompt": "second"}]
    table = clean(rows, TOK).dataset.to_dict()
    assert (table["original_original_prompt"], table["original_prompt"]) == (["first", None], [None, "second"])


def test_a_message_keeps_its_other_keys_through_each_conversion():
    call = {"id": "call-7", "type": "function", "function": {"name": "eta", "arguments": "now"}}
    prompt = [{"role": "human", "content": "Why?", "value": "high"}]
    completion = [
        {"from": "human", "value": "Why?", "Name": "Ada"},
        {"from": "function_call", "value": '{"name": "eta"}', "weight": 0},
        {"role": "assistant", "content": "So.", "tool_calls": [call]},
    ]
    (row,) = written([{"prompt": prompt, "completion": completion}])
    assert row["prompt"] == [{**kit.user("Why?"), "value": "high", "Name": "Ada"}]
    assert (row["completion"][0]["weight"], row["completion"][1]["original_tool_calls"]) == (0, [call])


def test_class_names_and_column_types_come_through_parquet():
    table = kit.table(labeled(["late", "early"] * 4)).class_encode_column("label").rename_column("label", "labels")
    table = table.add_column("seen", pa.array([10**18 + 1] * 8, pa.timestamp("ns")))
    table.to_parquet("a.parquet")
    result = clean("a.parquet", TOK).dataset
    assert result.features["label"].names == ["early", "late"] and result.data["seen"] == table.data["seen"]
    table.cast_column("labels", datasets.ClassLabel(names=["late", "early"])).to_parquet("b.parquet")
    with pytest.raises(ValueError, match=r"b\.parquet row 0: labels numbers its classes differently"):
        clean(["a.parquet", "b.parquet"], TOK)


def test_what_is_not_read_as_a_row_is_named():
    name = saved("a.csv", "Export of March\n\n,prompt,completion\n7,Why?,So.\n,prompt,completion\n")
    assert written(name) == [{"prompt": "Why?", "completion": "So.", "Unnamed: 0": "7"}]
    assert "above the header at a.csv:3, the repeated header at a.csv:5" in str(clean(name, TOK).report)
    name = saved("a.json", json.dumps({"train": kit.chats(3), "test": kit.chats(2, seed=1)}))
    assert 'not read as rows: test beside "train" in a.json' in clean(name, TOK).report.summary
    assert written(name, split="test") == kit.chats(2, seed=1)


@pytest.mark.parametrize("examples", [[], [{"text": "Like this."}]])
def test_a_lone_row_is_not_taken_for_the_list_that_it_holds(examples):
    row = {**kit.chats()[0], "examples": examples}
    assert written(saved("one.jsonl", as_lines([row]))) == [row]


def test_a_role_in_another_case_or_with_spaces_costs_no_row():
    turns = [{"role": "User", "content": "Why?"}, {"role": "assistant ", "content": "So."}]
    assert written([{"messages": turns}]) == [{"messages": [kit.user("Why?"), kit.assistant("So.")]}]


def test_the_images_of_a_shuffled_dataset_keep_their_bytes():
    pytest.importorskip("PIL")
    rows = [{**one, "photo": {"bytes": bytes([at]), "path": None}} for at, one in enumerate(kit.chats())]
    table = kit.table(rows).cast_column("photo", datasets.Image()).shuffle(seed=0)
    result = clean(table, TOK).dataset
    assert result.features["photo"] == datasets.Image()
    assert result.data["photo"].to_pylist() == table.flatten_indices().data["photo"].to_pylist()
