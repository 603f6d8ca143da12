"""The package's names, on any supported stack."""

import trl

import trainguard


def test_a_star_import_gives_every_name_that_the_installed_trl_allows():
    names = {}
    exec("from trainguard import *", names)
    missing = set(dir(trainguard)) - set(names) - {"__version__"}
    assert missing == (set() if hasattr(trl, "GRPOTrainer") else {"GuardedGRPOTrainer"})
