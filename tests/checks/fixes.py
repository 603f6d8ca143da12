"""Carry out a finding's fix in the second run of its scenario."""

import json
import re
import warnings

import datasets
import numpy
import torch
import transformers as hf

import trainguard
from tests import kit

# What a reader of a fix would import.
_NAMES = {
    **{module.__name__: module for module in (datasets, json, numpy, torch, trainguard)},
    "DataCollatorForLanguageModeling": hf.DataCollatorForLanguageModeling,
    "DataCollatorForSeq2Seq": hf.DataCollatorForSeq2Seq,
}


class Fix:
    """A faulty scenario is run twice: with an empty `Fix`, which is false, and then with the one that it was given.

    The scenario takes the new values from `settings`, runs printed code with `run`, `value` or `dataset`, and does
    what a sentence says under `if fix.says(...)`.
    """

    def __init__(self, finding=None):
        self.finding = finding
        self.was_used = False

    def __bool__(self):
        return self.finding is not None

    def settings(self, **faulty):
        """These settings, with the finding's edits applied."""
        if not self:
            return faulty
        assert self.finding.edits, self.finding.fix
        self.was_used = True
        return {**faulty, **{edit.setting: edit.value for edit in self.finding.edits}}

    def says(self, words):
        """False in the first run. In the second, the fix must hold these words, so that a test cannot outlive them."""
        if not self:
            return False
        assert words in self.finding.fix, self.finding.fix
        self.was_used = True
        return True

    def run(self, start, **names):
        """The value of the expression that begins with `start` in the printed fix. Only for the second run."""
        assert self.says(start)
        text = self.finding.fix[self.finding.fix.index(start) :]
        # It ends at the first closing bracket after `start` that leaves valid Python, and that no method follows.
        for closing in re.finditer(r"[)\]}](?!\.\w+\()", text):
            if closing.end() >= len(start) and _is_expression(code := text[: closing.end()]):
                return eval(code, {**_NAMES, **names})
        raise AssertionError(f"no whole expression in {text!r}")

    def value(self, start, faulty, **names):
        """`faulty` in the first run, and in the second what the printed code gives."""
        return self.run(start, **names) if self else faulty

    def dataset(self, start, rows, *, changes=(), drops=(), **names):
        """The rows in the first run, and in the second what the printed code makes of them as `dataset`.

        Nothing may be lost: only the columns in `changes` differ, and only the rows numbered in `drops` are gone.
        """
        if not self:
            return rows
        mended = self.run(start, dataset=(given := kit.table(rows)), **names)

        def rest(row):
            return {name: cell for name, cell in row.items() if name not in changes}

        assert list(map(rest, mended)) == [rest(row) for number, row in enumerate(given) if number not in drops]
        return mended


def _is_expression(code):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(code, "the fix", "eval")
    except SyntaxError:
        return False
    return True
