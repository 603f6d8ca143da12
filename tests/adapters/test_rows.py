"""The vectorised scan against plain Python, on random rows."""

from dataclasses import fields
from unittest import mock

from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from tests import kit
from trainguard.adapters.dataset import sources
from trainguard.adapters.dataset.collator_rule import stored_rule
from trainguard.adapters.dataset.table_scan import TableScan
from trainguard.adapters.rows.row_facts import (
    scan_side,
)
from trainguard.adapters.rows.setup import Setup
from trainguard.adapters.tokenizer.vocabulary import read_tokenizer
from trainguard.facts.base import Origin, Task
from trainguard.facts.model import ModelFacts
from trainguard.facts.ragged import Ragged, Sequences

WORDS = read_tokenizer(kit.tokenizer())
SETUP = Setup(Task.CAUSAL, ModelFacts(output_size=12), WORDS)
token = st.sampled_from([0, 1, 2, 3, 5, 9, 11, 700, -3, *WORDS.chat.response_ids, *WORDS.chat.instruction_ids])
position = token.flatmap(
    lambda value: st.tuples(
        st.just(value), st.sampled_from([value, value, -100, -100, 9, -1]), st.sampled_from([1, 1, 1, 0])
    )
)
tables = st.lists(st.lists(position, max_size=12), min_size=1, max_size=10)
int_rows = st.lists(st.lists(st.integers(0, 9), max_size=6), min_size=1, max_size=6)


def scan(rows, setup=SETUP):
    ids, labels, mask = (Ragged.of([[one[column] for one in row] for row in rows]) for column in range(3))
    return scan_side(setup, Sequences(ids, labels, mask.like(mask.values != 0)))


def as_rows(table):
    return list(zip(*(getattr(table, column.name).tolist() for column in fields(table)), strict=True))


def as_lists(ragged):
    return [ragged.row(index).tolist() for index in range(len(ragged))]


@given(tables)
def test_counts_equal_a_python_loop(rows):
    side = scan(rows)
    counts, detail = side.counts, side.read_detail()
    for index, row in enumerate(rows):
        kept = [one for one in row if one[2] or one[1] != -100]
        targets = [(at, *one) for at, one in enumerate(kept) if at and one[1] != -100]
        labels = [label for _, _, label, _ in targets]
        assert (counts.length[index], counts.positions[index], counts.supervised[index]) == (
            len(kept),
            len(row),
            len(targets),
        )
        assert (counts.id_min[index], counts.id_max[index]) == (min(row, default=[0])[0], max(row, default=[0])[0])
        assert counts.label_min[index] == min([0, *labels]) and (counts.label_max[index] >= 12) == (
            max([0, *labels]) >= 12
        )
        assert counts.mismatched[index] == sum(value != label for _, value, label, _ in targets)
        assert counts.unattended[index] == sum(not attended for *_, attended in targets)
        assert (detail.first_trained[index], detail.last_trained[index]) == (
            (targets[0][0], targets[-1][0]) if targets else (-1, -1)
        )
        assert detail.unknown_targets[index] == labels.count(WORDS.unk_id)


@given(tables, st.sampled_from([Task.CAUSAL, Task.SEQ2SEQ]))
def test_a_rows_facts_do_not_depend_on_its_neighbours(rows, task):
    setup = Setup(task, SETUP.model, WORDS)
    together = scan(rows, setup).read_detail()
    assert as_rows(together) == [as_rows(scan([row], setup).read_detail())[0] for row in rows]


@given(int_rows)
def test_hashes_are_equal_exactly_for_equal_rows(rows):
    hashes = scan_side(SETUP, Sequences(Ragged.of(rows))).read_detail().row_hash.tolist()
    assert [[one == other for other in hashes] for one in hashes] == [[one == other for other in rows] for one in rows]


@given(tables, st.data(), st.sampled_from([1, 8, 64]))
def test_arrow_chunks_and_selections_give_the_same_facts(rows, data, chunk_tokens):
    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=12))
    columns = {
        name: [[one[index] for one in row] for row in rows]
        for index, name in enumerate(("input_ids", "labels", "attention_mask"))
    }
    source = sources.ArrowSource(Dataset.from_dict(columns).select(chosen))
    rule = stored_rule(source.columns, Task.CAUSAL)
    reader = TableScan(SETUP, source, Origin(), rule)
    with mock.patch.object(sources, "CHUNK_TOKENS", chunk_tokens):
        (side,) = reader.sides(rule, [chunk for rank in range(3) for chunk in reader.scan(rule, rank, 3)])
    expected = scan([rows[index] for index in chosen])
    assert as_rows(side.read_detail()) == as_rows(expected.read_detail())
    assert side.counts.supervised.tolist() == expected.counts.supervised.tolist()


@given(int_rows, st.integers(1, 5))
def test_ragged_operations_equal_list_operations(rows, limit):
    ragged = Ragged.of(rows)
    assert as_lists(ragged.truncate(limit)) == [row[:limit] for row in rows]
    assert as_lists(ragged.truncate(limit, keep_end=True)) == [row[-limit:] for row in rows]
    assert as_lists(ragged.join(Ragged.of(rows[::-1]))) == [
        one + other for one, other in zip(rows, rows[::-1], strict=True)
    ]
    assert as_lists(ragged.keep(ragged.values > 4)) == [[value for value in row if value > 4] for row in rows]
