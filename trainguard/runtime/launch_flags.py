"""The flags of `trainguard run`, which win over the arguments of every guard in its processes."""

from trainguard.core.settings import Options
from trainguard.startup._trainguard_process import plan_of_launch


def with_flags_of_launch(options: Options) -> Options:
    plan = plan_of_launch()
    return options.overridden_by(plan["options"]) if plan else options
