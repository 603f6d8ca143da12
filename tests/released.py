"""What the tree offers. To pin a release: python -m tests.released > tests/data/released-COMMIT.json

Then take out the members of facts that the manual does not show.
"""

import dataclasses
import enum
import inspect
import json
import typing

import typer

import trainguard
from trainguard.cli import app
from trainguard.core.registry import all_checks

RESULTS = ("Excerpt", "Finding", "Report", "Skipped", "WeightBounds")
FACTS = ("RowFacts", "ScheduleFacts", "StepFacts", "TargetFacts")


def arguments_of(function):
    """Each named argument, as [name, whether it can be given by position, its default]."""
    parameters = inspect.signature(function).parameters.values()
    return [
        [one.name, one.kind is one.POSITIONAL_OR_KEYWORD, "required" if one.default is one.empty else repr(one.default)]
        for one in parameters
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]


def dataclasses_in(annotation):
    if dataclasses.is_dataclass(annotation):
        return [annotation]
    parts = annotation if isinstance(annotation, list) else typing.get_args(annotation)
    return [found for part in parts for found in dataclasses_in(part)]


def members_of(cls, path, outer=()):
    """Dotted paths of all that can be read from this class. Paths stay the same when an inner class is renamed."""
    hints = typing.get_type_hints(cls)
    names = {*hints, *dir(cls)}
    paths = [f"{path}.{name}" for name in sorted(names) if not name.startswith("_")]
    for name, annotation in hints.items():
        for inner in dataclasses_in(annotation):
            if inner not in (cls, *outer):
                paths += members_of(inner, f"{path}.{name}", (cls, *outer))
    return paths


def describe():
    public = {name: getattr(trainguard, name) for name in trainguard.__all__}
    enums = {name: one for name, one in public.items() if isinstance(one, enum.EnumMeta)}
    # A guarded trainer takes its parent's arguments, and adds its mixin's.
    called = {
        name: one
        for name, one in public.items()
        if not name.startswith("Guarded") and name not in (*enums, *FACTS, "Skip", "NotApplicable")
    }
    commands = typer.main.get_command(app).commands
    return {
        "names": sorted(public),
        "arguments": {name: arguments_of(one) for name, one in called.items()},
        "values": [f"{name}.{member.name}={member.value}" for name, one in enums.items() for member in one],
        "members": [path for name in (*RESULTS, *FACTS) for path in members_of(public[name], name)],
        "flags": [
            f"{name} {flag}"
            for name, command in commands.items()
            for parameter in command.params
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        ],
        "commands": sorted(commands),
        "codes": sorted(all_checks()),
    }


if __name__ == "__main__":
    lists = describe()
    arguments = lists.pop("arguments")
    lines = [f"  {json.dumps(name)}: {json.dumps(one)}" for name, one in arguments.items()]
    print('{\n "arguments": {\n' + ",\n".join(lines) + "\n }," + json.dumps(lists, indent=1)[1:])
