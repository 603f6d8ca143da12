"""When a check runs: whenever its kind of facts is given, as far as its own options allow."""

from dataclasses import dataclass, field

from trainguard.core.facts.base import Origin, Scope, Task
from trainguard.core.needs import MORE_THAN_A_LIVE_BATCH
from trainguard.core.registry import Check
from trainguard.data_files.layouts import TASKS


@dataclass(frozen=True)
class Moment:
    """A time in a guarded run, or a command, at which checks get their facts."""

    words: str
    meaning: str = ""
    is_command: bool = False
    # What the facts of this moment are about, which decides whether a check takes them.
    origin: Origin = field(default_factory=Origin)
    tasks: tuple[Task, ...] = tuple(Task)
    # The commands that reach this moment too, with no training.
    reached_by: tuple[str, ...] = ()


_BATCH = Scope.UNSCANNED_BATCH
_DRY_RUN = "`trainguard run --dry-run`"

# In the order of a run. A name such as "setup" is that of the watchers' phase.
MOMENTS = {
    "constructor": Moment(
        "in the constructor",
        "While a guarded trainer is built, or any TRL trainer under `trainguard run`",
        reached_by=(_DRY_RUN,),
    ),
    "setup": Moment("before step 1", "At the start of `train()`", reached_by=("`audit(trainer)`", _DRY_RUN)),
    "rehearsal": Moment(
        "in a rehearsal",
        "Before step 1, under `rehearse=True` or `trainguard run --rehearse`. That also runs the checks at evaluation",
        reached_by=("`trainguard run --dry-run --rehearse`",),
    ),
    "resume": Moment("on a resume", "Before the first step, if the run starts from a checkpoint"),
    "first_rows": Moment(
        "on a stream's first rows", "On the first 256 rows as they are trained, of any data that was not read early"
    ),
    "batch": Moment("on each batch", "Before the forward pass of a training micro-batch", origin=Origin(scope=_BATCH)),
    "compute_loss": Moment("in `compute_loss`", "On the result of a guarded trainer's `compute_loss`"),
    "step": Moment(
        "at steps",
        "During an optimizer step, before the weights change. Costly checks watch only the first steps, or a few at "
        "growing intervals",
    ),
    "own_loop": Moment(
        "in a loop of your own",
        "Under `guard_loop`, at the backward passes, before the optimizer steps, and when the block ends",
    ),
    "generate": Moment("in `generate()`", "In any generation during the run", reached_by=("`guard_generation`",)),
    "eval_batch": Moment(
        "on each eval batch",
        "Before the forward pass of a batch that is evaluated or predicted",
        origin=Origin(scope=_BATCH, is_eval=True),
    ),
    "evaluation": Moment("at evaluation", "During or after a pass over an eval set"),
    "save": Moment("at a save", "Just before or after a checkpoint is written"),
    "epoch": Moment("after an epoch", "When the data loader has ended an epoch"),
    "end": Moment("at the end", "After the last step"),
    "crash": Moment("after a crash", "When the loader or a training step has raised, to name the cause"),
    "check": Moment("`trainguard check`, `trainguard clean`", is_command=True, tasks=tuple(TASKS.values())),
    "tokens": Moment("`trainguard tokens`", is_command=True),
    "doctor": Moment("`trainguard doctor`", is_command=True),
    "verify": Moment("`trainguard verify`", is_command=True),
    "audit_batch": Moment("`audit_batch`", is_command=True, origin=Origin(scope=Scope.LONE_BATCH)),
    "mask_responses": Moment("`mask_responses`", is_command=True),
    "masked_mean": Moment("`masked_mean`", is_command=True),
}


def moments_of(check: Check) -> list[Moment]:
    return [moment for name, moment in MOMENTS.items() if name in check.reads.moments and _takes(check, moment)]


def _takes(check: Check, moment: Moment) -> bool:
    if moment.origin.scope is _BATCH and MORE_THAN_A_LIVE_BATCH in check.needs:
        return False
    return any(check.applies(task, moment.origin) for task in moment.tasks)


def when_it_runs(check: Check) -> dict[str, str]:
    """Where and on what a check runs, as labeled lines. A line with nothing to say is left out."""
    moments = moments_of(check)
    commands = [command for moment in moments for command in moment.reached_by]
    commands += [moment.words for moment in moments if moment.is_command]
    tasks = [task.value for task in Task if check.tasks is not None and task in check.tasks]
    lines = {
        "In a run": ", ".join(moment.words for moment in moments if not moment.is_command),
        "Without training": ", ".join(dict.fromkeys(commands)),
        "Data": "eval sets too" if check.eval_sets else "",
        "Tasks": ", ".join(tasks),
        "Needs": "; ".join(need.what for need in check.needs),
    }
    return {label: text for label, text in lines.items() if text}
