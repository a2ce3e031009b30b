"""The settings of a study, and of `ctrforge tune`."""

from dataclasses import dataclass
from functools import partial

from ctrforge.errors import SettingsError
from ctrforge.settings import setting
from vertex.settings import ForwardingSettings
from vertex.tuning.study import Study

_DEFAULT_TRIALS = 20

_study = partial(setting, group="Study")


@dataclass(frozen=True, kw_only=True)
class StudySettings(ForwardingSettings):
    """Base of the settings of a hyperparameter study, whether it runs locally or on Vertex AI."""

    study: str = _study(
        help="YAML or JSON file that gives the metric and the parameters to search, as a Vertex AI StudySpec",
        metavar="FILE",
    )
    max_trial_count: int | None = _study(
        None,
        help=f"number of trials to run (default: the study file's count, else {_DEFAULT_TRIALS})",
        minimum=1,
    )
    parallel_trial_count: int | None = _study(
        None,
        help="number of trials that run at the same time (default: the study file's count, else 1)",
        minimum=1,
    )
    max_failed_trial_count: int | None = _study(
        None,
        help="number of failed trials that ends the study; with 0, Vertex AI ends the study if its first "
        "trial fails (default: failures don't end the study)",
        minimum=0,
    )

    def counts(self, study: Study) -> dict[str, int]:
        """The study's total, parallel and allowed failed trials, under Vertex AI's names for them.

        A flag overrides the study file.
        """
        flags = {
            "maxTrialCount": self.max_trial_count,
            "parallelTrialCount": self.parallel_trial_count,
            "maxFailedTrialCount": self.max_failed_trial_count,
        }
        counts = {"maxTrialCount": _DEFAULT_TRIALS, "parallelTrialCount": 1, "maxFailedTrialCount": 0}
        counts |= study.counts | {name: count for name, count in flags.items() if count is not None}
        total, parallel, failed = counts.values()
        if not (1 <= parallel <= total and 0 <= failed <= total):
            raise SettingsError(
                f"a study of {total} trials can't run {parallel} at a time and allow {failed} to fail. "
                "Raise --max_trial_count, or lower the other counts."
            )
        return counts


@dataclass(frozen=True, kw_only=True)
class TuneSettings(StudySettings):
    """The settings of `ctrforge tune`, which runs a study on this machine."""

    output: str = _study(
        help="folder that gets a subfolder for each trial, and the best trial's model in best/", metavar="DIR"
    )
    seed: int = _study(0, help="random seed of the search for the parameter values to try", minimum=0)
