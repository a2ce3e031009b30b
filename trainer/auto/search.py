"""The order in which candidates are tried. Each stage starts from the best candidate so far."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ctrforge.log import log
from trainer.auto.features import FeatureSet
from trainer.auto.trials import Candidate, Trial, TrialRunner

# The first guesses of --embedding_l2, times the number of rows. A prior of fixed width has this form.
_LINEAR_L2 = 4.0
_DEEP_L2 = 400.0
_L2_FACTOR = 3.0
_MAX_L2_STEPS = 4
# A smaller relative gain is no reason to go on in the same direction.
_MIN_GAIN = 3e-4
_FIRST_ARGUMENTS = {"dim": 10, "hidden": [128, 128], "dropout": 0.2}
# Other models, each of which is tried with the leader's features and settings.
_ALTERNATIVES: list[tuple[str, dict[str, Any]]] = [
    ("finalmlp", {"dim": 10, "hidden1": [128, 128], "hidden2": [128], "dropout": 0.2}),
    ("deepfm", {"dim": 16, "hidden": [256, 256], "dropout": 0.2, "batch_norm": True}),
    ("dcn", {"dim": 10, "depth": 3, "hidden": [128, 128], "dropout": 0.2}),
]
# HugeCTR has neither L2 on embeddings nor a moving average, so its search varies the learning rate.
_NOT_IN_HUGECTR = ("embedding_l2", "ema_decay", "embedding_init")


class OutOfTimeError(Exception):
    """Ends the search, because there is no time to train another candidate."""


@dataclass
class Search:
    """Tries candidates, and calls `on_leader` whenever one is the best so far."""

    runner: TrialRunner
    deadline: float
    on_leader: Callable[[Trial], None]
    trials: list[Trial] = field(default_factory=list)

    @property
    def leader(self) -> Trial:
        return max(self.trials, key=lambda trial: trial.quality)

    def baseline(self, features: FeatureSet, is_needed: bool = False) -> Trial:
        """Logistic regression on these features. If `is_needed`, it is trained however late."""
        settings = {
            "lr": 0.01,
            "embedding_l2": _rounded(_LINEAR_L2 / features.search_rows),
            "embedding_init": 1e-3,
        }
        candidate = self._supported(Candidate(features, "logistic", settings={**settings, "ema_decay": 0.99}))
        return self.run(candidate, is_needed=is_needed)

    def first_network(self, features: FeatureSet) -> Trial:
        settings = {
            "lr": 0.003,
            "embedding_l2": _rounded(_DEEP_L2 / features.search_rows),
            "embedding_init": 0.005,
        }
        return self.run(
            self._supported(Candidate(features, "deepfm", _FIRST_ARGUMENTS, {**settings, "ema_decay": 0.99}))
        )

    def tune(self, start: Trial) -> Trial:
        """Moves the regularization up, or else down, for as long as that helps. Returns the best trial."""
        name = "embedding_l2" if "embedding_l2" in start.candidate.settings else "lr"
        best = start
        for factor in (_L2_FACTOR, 1 / _L2_FACTOR):
            for _ in range(_MAX_L2_STEPS):
                trial = self.run(
                    best.candidate.with_settings(**{name: _rounded(best.candidate.settings[name] * factor)}),
                    to_beat=best.quality,
                )
                if trial.quality <= best.quality + _MIN_GAIN * abs(best.quality):
                    break
                best = trial
            if best is not start:
                break
        return best

    def alternatives(self, best: Trial) -> Iterator[Trial]:
        for model, arguments in _ALTERNATIVES:
            yield self.run(
                replace(best.candidate, model=model, arguments=arguments), to_beat=self.leader.quality
            )

    def run(self, candidate: Candidate, to_beat: float = -math.inf, is_needed: bool = False) -> Trial:
        """Trains a candidate, logs its line, and returns its trial."""
        if known := next((trial for trial in self.trials if trial.candidate.name == candidate.name), None):
            return known
        if time.monotonic() > self.deadline and not is_needed and not self.runner.is_done(candidate):
            raise OutOfTimeError
        trial = self.runner.run(candidate, to_beat, self.deadline, is_needed)
        self.trials.append(trial)
        is_leader = bool(trial.metrics) and self.leader is trial
        log.info(
            f"{len(self.trials):>3}  {summary(trial, self.runner.monitor.metric)}{'  (best)' * is_leader}"
        )
        if is_leader:
            self.on_leader(trial)
        return trial

    def _supported(self, candidate: Candidate) -> Candidate:
        if self.runner.engine["engine"] != "hugectr":
            return candidate
        return replace(
            candidate, settings={k: v for k, v in candidate.settings.items() if k not in _NOT_IN_HUGECTR}
        )


def at_full_size(candidate: Candidate) -> Candidate:
    """The candidate for all training rows. More rows need less L2 for each, in proportion."""
    full = replace(candidate, is_full_size=True)
    if l2 := candidate.settings.get("embedding_l2"):
        return full.with_settings(embedding_l2=_rounded(l2 * candidate.rows / full.rows))
    return full


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def description(candidate: Candidate) -> str:
    """A candidate's features and the settings that tell it from the others."""
    shown = {
        **candidate.arguments,
        **{k: v for k, v in candidate.settings.items() if k in ("lr", "embedding_l2")},
    }
    words = ", ".join(f"{name} {value}" for name, value in shown.items())
    return f"{candidate.features.name} features{', all rows' * candidate.is_full_size}, {words}"


def summary(trial: Trial, metric: str) -> str:
    """One line about a trial, for the log."""
    metrics = trial.metrics
    figures = (
        f"{metric} {metrics[metric]:.4f} {metrics['epochs']:5.1f} epochs {metrics['seconds']:5.0f} s"
        if metrics
        else ""
    )
    return f"{trial.candidate.model:<8}  {figures}  {trial.outcome:<11}  {description(trial.candidate)}"
