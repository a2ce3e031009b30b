"""`ctrforge pipeline`: runs a spec on this machine, and points `current` at each model that passes."""

import datetime
import itertools
import os
import shutil
from pathlib import Path
from typing import Any

from ctrforge.cli import Command
from ctrforge.errors import OutputError, SettingsError
from ctrforge.io.bigquery import reading_once
from ctrforge.io.locking import exclusive
from ctrforge.io.paths import local_path, writing
from ctrforge.log import log
from ctrforge.settings import takes
from inference.commands.evaluate import command as evaluate_command
from inference.scoring.online import open_with_workflow
from preprocess.job import command as preprocess_command
from trainer.auto.job import command as auto_command
from trainer.task import command as train_command
from vertex.forwarded import ForwardedFlags
from vertex.jobs.requests import EVALUATION_FILE, REPORT_FILE
from vertex.pipeline.checks import check_gates, checking, step_configs, warn_of_risks
from vertex.pipeline.inputs import raw_signatures
from vertex.pipeline.runs import RUNS_FOLDER, Run, all_runs, new_run, run_of
from vertex.pipeline.settings import PipelineSettings
from vertex.pipeline.spec import Spec
from vertex.tuning.checks import check_study
from vertex.tuning.local import tune
from vertex.tuning.settings import TuneSettings
from vertex.tuning.study import Study

CURRENT = "current"
_DOOMED_PREFIX = ".pruned-"


@takes(PipelineSettings)
@reading_once()
def run_pipeline(**settings: Any) -> dict[str, Any]:
    """Preprocesses, trains and evaluates as a spec says, and puts the model in service if it passes.

    This is `ctrforge pipeline` in Python. Returns the `run`'s folder, whether it `passed`, its main metrics,
    its `report`, and the model that is `in_service`. A failed gate does not raise. An interrupted run resumes
    when it is called again with the same spec and files on the same date.
    """
    chosen = PipelineSettings.from_values(settings)
    root = local_path(chosen.output)
    if chosen.spec is None:
        return _roll_back(root)
    spec = Spec.read(chosen.spec)
    date = spec.date_of_run(chosen.date)
    dated = spec.on(date)
    configs = _checked_configs(dated, chosen.spec, f"{root}/{RUNS_FOLDER}/{date}")
    warn_of_risks(spec, chosen.spec)
    if chosen.dry_run:
        return configs
    raw_signatures(dated.section("evaluate"))  # a missing file must not wait until after training
    rows = raw_signatures(dated.reading) + raw_signatures(dated.section("train"))
    with exclusive(root, "--output"):
        run = _resumed_or_new(root, spec, date, rows, chosen.restart)
        _complete(run, dated, root)
        _prune(root, spec.content["keep_runs"])
    in_service = run.located(_in_service(root))
    return {
        "run": run.folder,
        **run.result,
        "report": f"{run.folder}/{REPORT_FILE}",
        "in_service": in_service,
    }


def _checked_configs(spec: Spec, file: str, folder: str) -> dict[str, Any]:
    configs = step_configs(spec, folder)
    for name, config in configs.items():
        with checking(file, name, config) as words:
            flags = ForwardedFlags(words)
            if name == "preprocess":
                flags.check_preprocess(folder)
            elif name == "auto":
                flags.check_auto(folder)
            elif name == "evaluate":
                flags.check_scoring(evaluate_command, [])
            elif name == "tune":
                study = TuneSettings.from_values({**spec.section("tune"), "output": folder}).study
                check_study(flags, Study.read(study))
            else:
                flags.check_trainer()
    check_gates(spec, file)
    return configs


def _in_service(root: Path) -> str | None:
    """The path within the pipeline's folder of the model in service, if there is one."""
    link = root / CURRENT
    if not os.path.lexists(link):
        return None
    if not link.is_symlink() or not os.readlink(link).startswith(f"{RUNS_FOLDER}/"):
        raise OutputError(
            f"{link} is not a pipeline's link, and would be lost.", "Move it away, or change --output."
        )
    if not link.exists():
        raise OutputError(
            f"{link} leads to {os.readlink(link)}, which is gone.", "Restore that, or delete the link."
        )
    return os.readlink(link).rstrip("/")


def _put_in_service(root: Path, model: str) -> None:
    """Points `current` at a model in one step, once all of the model's files are whole and in place."""
    saved, _ = open_with_workflow(root / model)
    saved.folder.verified_files()
    draft = root / f".{CURRENT}.draft"
    with writing(root):
        draft.unlink(missing_ok=True)
        draft.symlink_to(model)
        draft.replace(root / CURRENT)
    log.info(f"{root / CURRENT} now leads to {model}")


def _resumed_or_new(root: Path, spec: Spec, date: datetime.date, rows: Any, restarts: bool) -> Run:
    in_service = _in_service(root)
    for last in all_runs(str(root))[-1:]:
        is_same = (last.date, last.identity) == (date.isoformat(), spec.on(date).identity(rows))
        # A warm start from a model that has since been rolled back is not worth finishing.
        has_start = last.start in (None, in_service) or last.model == in_service
        if is_same and has_start and not last.is_finished and not restarts:
            log.info(f"resuming {last.folder}")
            return last
    taken = [run.id for run in all_runs(str(root))]
    names = (f"{date}-{number}" if number > 1 else str(date) for number in itertools.count(1))
    # A folder with no visible file is one whose run was killed before it had a record.
    name = next(n for n in names if n not in taken and not any((root / RUNS_FOLDER / n).glob("[!.]*")))
    return new_run(str(root), name, spec, date, in_service, rows)


def _call(command: Command, *words: str) -> Any:
    return command.function(**command.read_settings(words))


def _complete(run: Run, spec: Spec, root: Path) -> None:
    """Runs the steps that the run has not finished."""
    if spec.trainer != "auto" and not run.has_data:
        log.info(f"{run.id}: preprocessing")
        flags = run.config_flags("preprocess", spec.preprocess_config(run.located(run.start)))
        _call(preprocess_command, *flags, "--output", run.data)
        run.has_data = True
        run.save()
    if not run.model:
        log.info(f"{run.id}: training")
        run.model = run.relative(_trained_model(run, spec))
        run.save()
    while (baseline := _in_service(root)) != run.model:
        log.info(f"{run.id}: evaluating against {baseline}" if baseline else f"{run.id}: evaluating")
        config = run.evaluate_config(spec, run.located(baseline))
        outputs = (
            "--report",
            f"{run.folder}/{REPORT_FILE}",
            "--result_file",
            f"{run.folder}/{EVALUATION_FILE}",
        )
        run.replaced = baseline
        run.record_evaluation(_call(evaluate_command, *run.config_flags("evaluate", config), *outputs))
        if not run.result["passed"]:
            run.replaced = None
            log.warning(f"the model is not put in service. {run.folder}/{REPORT_FILE} has its figures.")
            break
        if _in_service(root) == baseline:  # or else there has been a rollback meanwhile
            _put_in_service(root, run.model)
    run.is_finished = True
    run.save()


def _trained_model(run: Run, spec: Spec) -> str:
    config = spec.training_config(run.data, run.located(run.start))
    if spec.trainer == "tune":
        flags = run.config_flags("train", config)
        return tune(**spec.section("tune"), output=f"{run.folder}/study", flags=flags)["model_dir"]
    command = auto_command if spec.trainer == "auto" else train_command
    _call(command, *run.config_flags(spec.trainer, config), "--model_dir", f"{run.folder}/model")
    return f"{run.folder}/model"


def _prune(root: Path, keep: int) -> None:
    """Deletes all but the newest runs, the one in service, and the one that a rollback needs."""
    live = run_of(str(root), _in_service(root))
    previous = run_of(str(root), live.replaced) if live else None
    with writing(root):
        for run in all_runs(str(root))[:-keep]:
            if run not in (live, previous):
                log.info(f"deleting {run.folder}")
                Path(run.folder).rename(root / RUNS_FOLDER / f"{_DOOMED_PREFIX}{run.id}-{run.started}")
        for folder in (root / RUNS_FOLDER).glob(f"{_DOOMED_PREFIX}*"):
            shutil.rmtree(folder)


def _roll_back(root: Path) -> dict[str, Any]:
    """It takes no lock, so that it works while a run is training."""
    live = run_of(str(root), _in_service(root))
    if live is None:
        raise SettingsError(f"{root} has no model in service.", "Give the --output of a pipeline.")
    if not live.replaced or not (root / live.replaced).exists():
        cause = "has been pruned" if live.replaced else "does not exist, as it was the first"
        raise SettingsError(
            f"the model before that of {live.folder} {cause}.", "Run the pipeline with better data."
        )
    _put_in_service(root, live.replaced)
    return {"withdrawn": live.located(live.model), "in_service": live.located(live.replaced)}
