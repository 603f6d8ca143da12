"""The vectorized scan against plain Python, on random rows."""

from dataclasses import fields, replace
from unittest import mock

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from tests import kit
from trainguard.core.facts.base import Origin, Task
from trainguard.core.facts.model import ModelFacts
from trainguard.core.facts.ragged import Ragged, Sequences
from trainguard.hf.tokenizer.vocabulary import read_tokenizer
from trainguard.scan import sources
from trainguard.scan.collator_rule import stored_rule
from trainguard.scan.rows.row_facts import scan_side
from trainguard.scan.rows.setup import Setup
from trainguard.scan.table_scan import TableScan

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


# Token ids in the order of NAMES. They lie in one range, in a few, and too far apart to be sought as ranges.
NAMES = ("pad", "bos", "eos", "end", "unk", "open", "untrained", "user", "assistant", "word", "other")
VOCABULARIES = {
    "first": (0, 1, 2, 3, 4, 5, 7, 6, 8, 9, 300),
    "last": (5000, 5001, 5002, 5003, 5004, 5005, 5007, 0, 5006, 4999, 5008),
    "three ranges": (0, 1, 2, 9000, 100, 700, 9050, 699, 701, 50, 9010),
    "scattered": (0, 1000, 2000, 3000, 4000, 5000, 6000, 1, 999, 6001, 70_000),
}
ASKS, ANSWERS = ["open", "user"], ["open", "assistant"]


def random_chat(rng):
    """The names of a row's tokens, and whether each has a label. Turns may be empty, cut short or out of order."""
    pieces = [ASKS, ANSWERS, ["end"], ["word", "other"], ["bos"] * 2, ["pad"] * 2, ["eos"] * 3, *([n] for n in NAMES)]
    chances = np.array([4, 4, 4, 4] + [1] * (len(pieces) - 4))
    chosen = rng.choice(len(pieces), rng.integers(12), p=chances / chances.sum())
    names = [name for index in chosen for name in pieces[index]]
    return names, np.repeat(rng.random(len(names)) < 0.6, rng.integers(1, 6))[: len(names)].tolist()


def turns_of(names, header):
    def ends_a_turn(at):
        return at == len(names) or names[at] == "end" or names[at : at + 2] in (ASKS, ANSWERS)

    starts = [at + 2 for at in range(len(names)) if names[at : at + 2] == header]
    return [(start, next(filter(ends_a_turn, range(start, len(names) + 1)))) for start in starts]


def detail_by_a_loop(names, labeled, ids):
    targets = [at for at in range(1, len(names)) if labeled[at]]
    first, last = (targets[0], targets[-1]) if targets else (-1, -1)
    answers, questions = turns_of(names, ANSWERS), turns_of(names, ASKS)
    answer = answers[-1] if answers else (max(first, 0), last + 1)
    answers_from = answers[0][0] if answers else last - 1 if questions else 0
    asked = [end > start + 1 and (start + end - 1) // 2 in targets for start, end in questions]
    special = [at for at, name in enumerate(names) if name in ("pad", "bos", "eos", "end")]
    ends = [at for at in special if names[at] in ("eos", "end") and at >= answers_from]
    tail = sum(at not in special for at in range(last + 1, len(names))) if targets else 0
    padding = (["pad"] * 2, ["eos"] * 3, ["end"] * 3)

    def last_id(places):
        return ids[names[places[-1]]] if places else -1

    return {
        "first_trained": first,
        "last_trained": last,
        "pad_targets": sum(names[: at + 1][-len(run) :] == run for at in targets for run in padding),
        "unknown_targets": sum(names[at] == "unk" for at in targets),
        "masked_tail": 0 if tail > 1 and names[-1] == names[-2] else tail,
        "stops_trained": sum(names[at] == "eos" and at in targets for at in ends),
        "closing_id": last_id([at for at in special if at in targets and at >= last - 1]),
        "masked_closing_id": last_id([at for at in ends if at not in targets and at - 1 in targets]),
        "double_bos": [name == "bos" for name in names[:3]] == [True, True, False],
        "untrained_id": ids["untrained"] if "untrained" in names else -1,
        "answers": len(answers),
        "answers_trained": sum(end > start and end - 1 in targets for start, end in answers),
        "questions": len(questions),
        "questions_trained": sum(asked),
        "first_question_trained": asked[0] if asked else -1,
        "answer_start": answer[0],
        "answer_end": answer[1],
        "row_hash": hash_by_a_loop([ids[name] for name in names]),
        "prompt_hash": hash_by_a_loop([ids[name] for name in names[: answer[0]]]),
        "answer_hash": hash_by_a_loop([ids[name] for name in names[answer[0] : answer[1]]]),
    }


def hash_by_a_loop(tokens):
    """The base is spelled out, as the data fingerprints in saved reports must keep their values."""
    total = sum(token * 0x5851F42D4C957F2D**place for place, token in enumerate(tokens)) + (len(tokens) << 40)
    return (total + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_details_of_chats_equal_a_python_loop(vocabulary, dtype):
    ids = dict(zip(NAMES, VOCABULARIES[vocabulary], strict=True))
    chat = replace(
        WORDS.chat,
        response_ids=tuple(map(ids.get, ANSWERS)),
        instruction_ids=tuple(map(ids.get, ASKS)),
        end_of_turn_id=ids["end"],
    )
    named = {f"{name}_id": ids[name] for name in ("pad", "bos", "eos", "unk")}
    words = replace(WORDS, chat=chat, special_ids=frozenset([*named.values(), ids["end"]]), **named)
    setup = Setup(Task.CAUSAL, ModelFacts(untrained_ids={ids["untrained"]: "<new>"}), words)
    rng = np.random.default_rng(0)
    for _ in range(60):
        chats = [random_chat(rng) for _ in range(rng.integers(1, 12))]
        rows = Ragged.of([np.array([ids[name] for name in names], dtype) for names, _ in chats])
        labels = np.where(Ragged.of([labeled for _, labeled in chats]).values, rows.values, -100)
        detail = scan_side(setup, Sequences(rows, rows.like(labels))).read_detail()
        for index, (names, labeled) in enumerate(chats):
            expected = detail_by_a_loop(names, labeled, ids)
            assert {name: getattr(detail, name)[index] for name in expected} == expected, (names, labeled)


@given(tables, st.sampled_from([Task.CAUSAL, Task.SEQ2SEQ]))
def test_a_rows_facts_do_not_depend_on_its_neighbors(rows, task):
    setup = Setup(task, SETUP.model, WORDS)
    together = scan(rows, setup).read_detail()
    assert as_rows(together) == [as_rows(scan([row], setup).read_detail())[0] for row in rows]


@given(int_rows)
def test_hashes_are_equal_exactly_for_equal_rows(rows):
    hashes = scan_side(SETUP, Sequences(Ragged.of(rows))).read_detail().row_hash.tolist()
    assert [[one == other for other in hashes] for one in hashes] == [[one == other for other in rows] for one in rows]


@given(tables, st.data(), st.sampled_from([1, 8, 64, 1000]))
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


@pytest.mark.parametrize("length", [2**16 - 1, 2**16])
def test_flags_of_a_very_long_row_are_counted_in_full(length):
    flags = Ragged.of([np.ones(length, bool), [True, False]])
    assert flags.count(flags.values).tolist() == [length, 1]
