"""Renderers keep data as text, and saved reports keep opening."""

import io
import json
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import kit
from trainguard import Excerpt, Finding, Report, Severity, Skipped, TrainGuardError, audit_data
from trainguard.findings import Chart, Span
from trainguard.report import terminal, text

HOSTILE = '<script>alert(1)</script><img src=x onerror="a">[bold red]x[/]\x1b]0;title\x07\x1b[2J\r\u202e{{ 7*7 }}'


def report_of(words):
    excerpt = Excerpt(words, (Span(words, "trained"), Span(words, "masked")), words)
    finding = Finding("no-steps", Severity.ERROR, words, words, words, words, (1,), words, (words,), (excerpt,))
    chart = Chart(words, "bars", (0, 1), (2, 3), (words, words), 1, words)
    return Report(
        (finding,), ("beta-zero",), (Skipped("double-bos", words),), (words,), {"rows": 2}, (chart,), (excerpt,)
    )


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.seen = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.seen.append((tag, sorted(name for name, _ in attributes)))


def test_data_adds_no_tag_to_the_page_and_the_page_fetches_nothing():
    hostile = report_of(HOSTILE)
    for render in (Report.to_html, Report._repr_html_, lambda report: report.preview[0]._repr_html_()):
        tags = Tags(render(hostile)).seen
        assert tags == Tags(render(report_of("tame"))).seen and "7*7" in render(hostile)
        assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & set(attributes)]


@pytest.mark.parametrize("color", [False, True])
def test_data_sends_no_code_to_the_terminal(color):
    def written(words):
        stream = io.StringIO()
        terminal.write(text.report_lines(report_of(words)), stream, color)
        return stream.getvalue()

    output = written(HOSTILE)
    assert output.count("\x1b") == written("tame").count("\x1b") and ("\x1b" in output) == color
    assert "[bold red]x[/]" in output and not {"\x07", "\r", "\u202e"} & set(output)


def test_an_ascii_log_does_not_crash():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    terminal.write(text.report_lines(report_of("船")), stream)
    assert b"\\u8239" in stream.buffer.getvalue()


@given(st.text())
def test_json_gives_the_report_back(words):
    assert Report.from_dict(json.loads(json.dumps(report_of(words).to_dict()))) == report_of(words)


@pytest.mark.parametrize("saved", [{"schema_version": 99}, {"schema_version": 1}, []])
def test_another_version_or_a_broken_report_is_refused(saved):
    with pytest.raises(ValueError, match=r"schema_version|whole"):
        Report.from_dict(saved)


def test_the_verdict_comes_first_then_findings_by_severity_then_what_was_skipped():
    rows = kit.chats()
    rows[3]["messages"][1]["content"] = None
    report = audit_data(rows, kit.tokenizer(), eval_data=kit.chats()[-8:])
    for shown in (str(report), report.to_html().rpartition("</style>")[2]):
        places = [
            shown.lower().index(part)
            for part in ("1 error and 1 warning", "error[null-cells]", "warning[eval-rows", "table was not found")
        ]
        assert places == sorted(places)
    assert "ship" in report.to_html() and "ship" not in json.dumps(report.without_excerpts().to_dict())
    with pytest.raises(TrainGuardError, match="null-cells"):
        report.raise_for_errors()
