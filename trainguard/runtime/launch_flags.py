"""The flags of `trainguard run`, which win over the arguments of every guard in its processes."""

from __future__ import annotations

import json
import os

from trainguard.runtime.startup._trainguard_process import PLAN_VARIABLE
from trainguard.settings import Options


def with_flags_of_launch(options: Options) -> Options:
    plan = os.environ.get(PLAN_VARIABLE)
    return options.overridden_by(json.loads(plan)["options"]) if plan else options
