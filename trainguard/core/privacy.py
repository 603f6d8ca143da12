"""Mark the user's data inside a sentence, so that a report can be given with it or without it.

Rows belong in excerpts. This is for what a sentence has to name: a column, a key, a role, or an exception's text.
"""

import re

# Two private-use characters, which no sentence of the guard's holds.
_OPEN, _CLOSE = "\ue002", "\ue003"
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}]")
_MARKED = re.compile(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}")


def private(value: object) -> str:
    return _OPEN + revealed(str(value)) + _CLOSE


def revealed(text: str) -> str:
    return _MARKS.sub("", text)


def hidden(text: str) -> str:
    return _MARKED.sub("…", text)
