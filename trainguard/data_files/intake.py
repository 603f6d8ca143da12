"""What became of each raw row that was read. Rows are numbered from 0 over all files."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

from trainguard.checks.fidelity.read.parts import MARKED_ROWS, has_marked_turn
from trainguard.data_files.cells import BadRow
from trainguard.data_files.records import Record

_ROWS_KEPT = 256


@dataclass(eq=False)
class Intake:
    lines: array[int] = field(default_factory=lambda: array("q"))
    # The row that each tokenized example came from.
    numbers: array[int] = field(default_factory=lambda: array("q"))
    # For each example, the token at which its first answer starts. Empty where the labels show that themselves.
    answer_starts: array[int] = field(default_factory=lambda: array("q"))
    # Those that could not be tokenized.
    refused: dict[int, BadRow] = field(default_factory=dict)
    lacks_template: bool = False
    # Examples at even distances, by their place among all examples.
    sample: dict[int, dict[str, Any]] = field(default_factory=dict)
    # The first few examples that mark a turn as not to be trained, wherever they are.
    marked: dict[int, dict[str, Any]] = field(default_factory=dict)
    _stride: int = 1
    _first_rows: list[int] = field(default_factory=list)
    _places: list[str] = field(default_factory=list)

    def add_record(self, record: Record) -> None:
        if self._places[-1:] != [record.place]:
            self._first_rows.append(len(self.lines))
            self._places.append(record.place)
        self.lines.append(record.number)

    def add_example(self, number: int, example: dict[str, Any]) -> None:
        if len(self.numbers) % self._stride == 0:
            self.sample[len(self.numbers)] = example
        if len(self.sample) > _ROWS_KEPT:
            self._stride *= 2
            self.sample = {index: one for index, one in self.sample.items() if index % self._stride == 0}
        if len(self.marked) < MARKED_ROWS and has_marked_turn(example):
            self.marked[len(self.numbers)] = example
        self.numbers.append(number)

    def place_of(self, number: int) -> str:
        return self._places[bisect_right(self._first_rows, number) - 1]

    def name_row(self, number: int) -> str:
        return f"{self.place_of(number)}{self.lines[number]}"
