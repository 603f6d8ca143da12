"""Output that a person can take in: axes, padding, progress bars, and a stop in a notebook."""

import io
import re
import sys

import datasets
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from tests import kit
from tests.cli.test_commands import MODEL, call
from tests.data_files.test_reading import as_lines, saved
from trainguard import Report, TrainGuard, TrainGuardError, show
from trainguard.findings import Chart
from trainguard.hf.progress import progress
from trainguard.report.charts import HEIGHT, drawing_of

TOK = kit.tokenizer()


def test_axes_have_names_and_round_numbers_and_a_rare_length_is_visible():
    chart = Chart("Lengths", "bars", (0, 700, 1400), (4321, 0, 1), mark=2048, x_label="tokens", y_label="rows")
    drawing, report = drawing_of(chart), Report(charts=(chart,))
    assert [label for _, label in drawing["y_ticks"]] == ["0", "2,000", "4,000", "6,000"]
    assert [label for _, label in drawing["x_ticks"]] == ["0", "500", "1,000", "1,500", "2,000"]
    assert [HEIGHT - point["y"] for point in drawing["points"][1:]] == [0, 1.5]
    assert {"tokens", "rows", "6,000"} <= set(re.findall(r">([^<]*)</text>", report.to_html()))
    assert Report.from_dict(report.to_dict()) == report


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_any_losses_fit_their_drawing(losses):
    drawing = drawing_of(Chart("Loss", "line", tuple(range(1, len(losses) + 1)), tuple(losses)))
    assert all(0 <= point["y"] <= HEIGHT for point in drawing["points"]) and 1 <= len(drawing["y_ticks"]) <= 7


@pytest.mark.parametrize("side", ["left", "right"])
def test_show_folds_padding(side):
    collator = hf.DataCollatorForSeq2Seq(kit.tokenizer(padding_side=side), padding="max_length", max_length=200)
    shown, length = str(show(kit.trainer(None, collator=collator))), len(kit.chat_rows(TOK)[0]["input_ids"])
    assert f"⟨padding: <|pad|> × {200 - length}⟩" in shown and shown.count("<|pad|>") == 1


@pytest.mark.parametrize("label", [-100, TOK.pad_token_id], ids=["masked", "trained"])
def test_show_folds_padding_that_no_attention_mask_marks(label):
    rows = [
        {"input_ids": one["input_ids"] + [TOK.pad_token_id] * 50, "labels": one["labels"] + [label] * 50}
        for one in kit.chat_rows(TOK)
    ]
    shown = str(show(kit.trainer(None, rows)))
    assert "<|pad|> × 50" in shown and "<|pad|>" * 4 not in shown


def test_show_does_not_fold_text_that_the_mask_hides():
    rows = [{**one, "attention_mask": [int(label >= 0) for label in one["labels"]]} for one in kit.chat_rows(TOK)]
    assert kit.facts()[0][0] in str(show(kit.trainer(None, rows)))


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Tee:
    write = flush = staticmethod(lambda *_: None)


@pytest.mark.parametrize(("stream", "is_drawn"), [(Terminal, True), (io.StringIO, False), (Tee, False)])
def test_a_progress_bar_is_drawn_only_on_a_terminal(stream, is_drawn, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    with progress(10, "rows", show=True) as bar:
        assert bar.disable != is_drawn


def test_clean_leaves_no_bar_of_datasets_in_a_log(monkeypatch):
    module = sys.modules["datasets.utils.tqdm"]
    monkeypatch.setattr(module, "HF_DATASETS_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr(module, "_hf_datasets_progress_bars_disabled", False)
    result = call("clean", saved("chats.jsonl", as_lines(kit.chats())), *MODEL, "-o", "clean.parquet")
    assert result.exit_code == 0 and "%|" not in result.stderr and not datasets.are_progress_bars_disabled()


def test_a_notebook_gets_the_finding_and_then_the_crash_that_it_explains():
    with pytest.raises(TrainGuardError) as caught:
        kit.trainer(TrainGuard(), learning_rate=0.0).train()
    stop = caught.value
    stop.__cause__ = ZeroDivisionError("of the trainer")
    lines = [re.sub(r"\x1b\[[\d;]*m", "", line) for line in stop._render_traceback_()]
    assert lines[0] == "TrainGuardError: 1 problem found" and lines[2].startswith(f"error[{stop.findings[0].code}]")
    assert lines[-1] == "ZeroDivisionError: of the trainer"
