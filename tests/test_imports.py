"""The package's names, on any supported stack."""

import trl

import trainguard


def test_a_star_import_gives_every_name_that_the_installed_trl_allows():
    names = {}
    exec("from trainguard import *", names)
    missing = set(dir(trainguard)) - set(names) - {"__version__"}
    assert missing == (set() if hasattr(trl, "GRPOTrainer") else {"GuardedGRPOTrainer"})


def test_no_two_kinds_of_facts_share_a_name():
    """A check's annotation is looked up by its name alone."""
    from trainguard.core.facts.base import Facts
    from trainguard.core.registry import all_checks

    all_checks()
    names = [kind.__name__ for kind in Facts.__subclasses__() if kind.__module__.startswith("trainguard.")]
    assert sorted(names) == sorted(set(names))
