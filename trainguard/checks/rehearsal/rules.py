"""Crashes that `rehearse=True` meets before step 1, and that no other check explains."""

from trainguard.core.facts.training import Failure, RehearsedEvaluationFacts, RehearsedSaveFacts
from trainguard.core.privacy import private
from trainguard.core.registry import Problem, check
from trainguard.findings import Severity


def _problem(message: str, failure: Failure, fix: str) -> Problem:
    return Problem(
        message,
        f"{failure.error_type}: {private(failure.text)}",
        fix,
        f"raised at {private(failure.place)}" + (f"; {failure.doubt}" if failure.doubt else ""),
        severity=Severity.WARNING if failure.doubt else None,
    )


@check("evaluation-crashes", Severity.ERROR)
def evaluation_crashes(facts: RehearsedEvaluationFacts) -> Problem | None:
    """Evaluation crashed in the rehearsal, and would crash again at the run's first evaluation.

    Two batches are tried. If they fail, the whole eval set is, so that a small sample is never the cause. It is a
    warning where training may cure it: `compute_metrics` works on perfect predictions, or a callback has yet to start.
    """
    if facts.failure is None:
        return None
    return _problem("evaluation crashes", facts.failure, "fix that line; trainer.evaluate() repeats the crash")


@check("saving-crashes", Severity.ERROR)
def saving_crashes(facts: RehearsedSaveFacts) -> Problem | None:
    """Saving crashed in the rehearsal, or its files could not be read back.

    An error where the run saves checkpoints and cannot write one. A warning where it saves none, since `save_model()`
    may never be called, and for files that were written, since your own code may load them in another way.
    """
    if facts.failure is None:
        return None
    if facts.is_written:
        fix = "fix the code that writes that file; to try it, call trainer.save_model() and load the result"
        return _problem("what is saved cannot be read back", facts.failure, fix)
    return _problem("saving crashes", facts.failure, "remove that cause; trainer.save_model() tries the model's part")
