"""Say which weights of a finished run to keep."""

from collections.abc import Iterable
from pathlib import Path

from trainguard.core.facts.base import Facts
from trainguard.hf import compat
from trainguard.hf.trainer.log import read_evaluations
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.scorecard import Outcome


class WeightsToKeep(Watcher):
    phase = Phase.END
    gives = ()

    def look(self) -> Iterable[Facts]:
        overview = self.run.judge.ledger.overview
        if overview.scorecard is not None and (advice := self._advice(overview.scorecard.outcome)):
            overview.lines["keep"] = advice
        return ()

    def _advice(self, outcome: Outcome) -> str:
        state, report = self.run.trainer.state, self.run.judge.report
        loud = {finding.code: finding for finding in (*report.errors, *report.warnings)}
        if outcome is Outcome.NOTHING and "eval-loss-rises" not in loud:
            return "the final weights are not worth keeping"
        if state.best_model_checkpoint and Path(state.best_model_checkpoint).is_dir():
            return f"keep {Path(state.best_model_checkpoint).name}, the best by the run's own metric"
        for name, evaluations in read_evaluations(state.log_history, {}).items():
            if "eval-loss-rises" in loud and loud["eval-loss-rises"].message.startswith(f"{name} "):
                step = min(evaluations, key=lambda evaluation: evaluation.loss).step
                if Path(compat.run_folder(self.run.trainer), f"checkpoint-{step}").is_dir():
                    return f"keep checkpoint-{step}, the one with the lowest {name}"
                return f"the lowest {name} was at step {step:,}, which has no checkpoint"
        if outcome is Outcome.WORSE or loud.keys() & {"loss-climbs", "predictions-collapsed"}:
            return "an earlier checkpoint may be better than the final weights: `trainguard doctor` finds it"
        has_gained = outcome in (Outcome.LEARNED, Outcome.LITTLE) and not loud
        return f"keep the final weights, of step {state.global_step:,}" if has_gained else ""
