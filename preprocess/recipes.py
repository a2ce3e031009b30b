"""Loads the workflow that --preset or --workflow names, and applies the flags that override its options.

A recipe is a workflow's definition as the user gives it: a preset, a Python or YAML file, or a `Workflow`.
"""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ctrforge.errors import DataError, SettingsError, listing, suggestion
from ctrforge.flags import read_mapping
from ctrforge.graph.sizing import usual_width
from ctrforge.io.folder import StoredFolder
from ctrforge.io.paths import local_path
from ctrforge.runtime import user_code
from ctrforge.store.model import WORKFLOW_FOLDER, WORKFLOW_FORMAT
from preprocess.settings import FEATURE_FLAGS, PreprocessSettings
from preprocess.vocabulary.growth import Retention
from preprocess.workflow.columns import Columns, Step
from preprocess.workflow.definition import Workflow
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.joins import JoinExternal
from preprocess.workflow.operators import Categorify
from preprocess.workflow.presets import PRESETS
from preprocess.workflow.registry import STEPS
from preprocess.workflow.side_table import SideTable
from preprocess.workflow.storage import read_workflow

_RECIPE_FIELDS = (
    "features",
    "join",
    "label",
    "positive",
    "regression",
    "regression_labels",
    "keep",
    "names",
    "separator",
    "decimal",
    "weight",
)


def find_recipe(settings: PreprocessSettings) -> Workflow | FittedWorkflow | None:
    """Loads the workflow that the settings name, and checks that the other settings suit it.

    Returns None for --label and --preset ncf, whose workflows are derived from the files.
    """
    given = PRESETS.get(settings.preset) if settings.preset else settings.workflow
    found = _load_recipe(os.fspath(given)) if isinstance(given, str | os.PathLike) else given
    if not isinstance(found, Workflow | FittedWorkflow | None):
        raise SettingsError(f"--workflow must be a file, a folder or a Workflow, not {type(found).__name__}.")
    if isinstance(found, FittedWorkflow):
        refused = ["vocabularies", "regression", "regression_labels", *FEATURE_FLAGS]
        if not settings.extend:
            refused += ["max_size", "freq_threshold", "max_pending", "evict_after", "join", "known_values"]
        for name in refused:
            if getattr(settings, name) not in (None, ()):
                raise SettingsError(f"--{name} can't change a workflow that is already fitted. Leave it out.")
    elif settings.extend:
        raise SettingsError("--extend needs a fitted workflow. Give its folder as --workflow.")
    if settings.engine == "nvtabular" and (isinstance(found, FittedWorkflow) or settings.vocabularies):
        raise SettingsError("--engine nvtabular fits a recipe from scratch. Leave it out.")
    if not settings.train and (settings.extend or not isinstance(found, FittedWorkflow)):
        raise SettingsError("--train must be given, for the workflow to learn from.")
    if settings.valid_negatives and not is_for_ranking(settings, found):
        raise SettingsError("--valid_negatives applies to ranking only. Leave it out.")
    for name in ("weight", "negative_rate", "regression_labels", "join", "known_values", *FEATURE_FLAGS):
        if getattr(settings, name) and is_for_ranking(settings, found):
            raise SettingsError(f"--{name} does not apply to ranking. Leave it out.")
    if settings.split_by and not (settings.valid_fraction or is_for_ranking(settings, found)):
        raise SettingsError("--split_by applies with --valid_fraction only. Leave it out.")
    return found


def is_for_ranking(settings: PreprocessSettings, recipe: Workflow | FittedWorkflow | None) -> bool:
    """Whether the run prepares user-item pairs for ranking, by --preset ncf or by a fitted workflow."""
    return settings.preset == "ncf" or (
        isinstance(recipe, FittedWorkflow) and recipe.workflow.task == "ranking"
    )


def with_overrides(workflow: Workflow, settings: PreprocessSettings) -> Workflow:
    """A copy of the workflow in which flags such as --max_size and --separator override its options."""
    limits = {
        name: getattr(settings, name)
        for name in ("max_size", "freq_threshold")
        if getattr(settings, name) is not None
    }
    features = workflow.declared.with_features(
        replace(
            each,
            chain=tuple(replace(op, **limits) if isinstance(op, Categorify) else op for op in each.chain),
        )
        for each in workflow.features.values()
    )
    changes = {
        name: getattr(settings, name) for name in ("positive", "regression", "names", "separator", "decimal")
    }
    if settings.regression_labels and not settings.label:  # with --label, they are spelled as in the header
        workflow = workflow.with_changes(regression=False, regression_labels=settings.regression_labels)
    if settings.weight == "":
        workflow = workflow.without_weight()
    elif settings.weight and not settings.label:
        changes["weight"] = settings.weight
        # Unless --names places it, the weight follows the other columns in a file without a header.
        if workflow.header_names and settings.weight not in workflow.header_names:
            changes["names"] = settings.names or [*workflow.header_names, settings.weight]
    return workflow.with_changes(
        features=features, **{name: value for name, value in changes.items() if value}
    )


def retention_for(settings: PreprocessSettings, recipe: Workflow | FittedWorkflow | None) -> Retention:
    """The values of --max_pending and --evict_after: as given, or else as a fitted workflow has them."""
    stored = recipe.retention if isinstance(recipe, FittedWorkflow) else Retention()
    given = {field.name: getattr(settings, field.name) for field in fields(Retention)}
    return replace(stored, **{name: value for name, value in given.items() if value is not None})


def open_workflow(path: Path) -> StoredFolder:
    """Opens a fitted workflow, given its folder, a model's folder or the output folder of preprocessing."""
    for root in (path, path / WORKFLOW_FOLDER):
        folder = StoredFolder.open(root, WORKFLOW_FORMAT)
        if folder.manifest:
            return folder
    raise DataError(
        f"{path} has no {WORKFLOW_FORMAT.manifest_name}. Give a folder that `ctrforge preprocess` wrote; "
        "NVTabular's ids come in through --vocabularies."
    )


def get_embedding_sizes(workflow: str | os.PathLike[str]) -> dict[str, tuple[int, int]]:
    """Suggests an embedding size for each categorical column of a fitted workflow, by NVTabular's rule.

    Args:
        workflow: The folder of a fitted workflow, of preprocessing's output, or of a saved model.

    Returns:
        A pair (cardinality, width) for each categorical column, including the multi-hot ones. The width is
            1.6 * cardinality ** 0.56, rounded and kept between 16 and 512.

    Raises:
        DataError: If the folder holds no fitted workflow.
    """
    slots = read_workflow(open_workflow(local_path(workflow))).schema.slots
    return {slot.name: (slot.size, usual_width(slot.size)) for slot in slots}


def _load_recipe(given: str) -> Workflow | FittedWorkflow:
    """Loads the value of --workflow: a Python file, a YAML file, or a fitted workflow."""
    location, name = user_code.split(given, "workflow")
    if location.endswith(".py"):
        recipe = getattr(user_code.load(location, "--workflow", SettingsError), name, None)
        if not isinstance(recipe, Workflow):
            raise SettingsError(f"--workflow: {location} has no recipe. Add `{name} = Workflow(...)` to it.")
        return recipe
    path = local_path(given)
    if path.is_dir():
        return read_workflow(open_workflow(path))
    content = read_mapping(given, "hold a recipe, with `label` and `features`")
    if path.name == WORKFLOW_FORMAT.manifest_name and "format_version" in content:
        return read_workflow(open_workflow(path.parent))
    try:
        return _from_mapping(content)
    except SettingsError as error:
        raise SettingsError(f"{given}: {error}") from None


def _from_mapping(content: dict[Any, Any]) -> Workflow:
    """Builds a workflow from the content of a YAML recipe."""
    for name in content:
        if name not in _RECIPE_FIELDS:
            raise SettingsError(f"a recipe has no field {name!r}.{suggestion(str(name), _RECIPE_FIELDS)}")
    groups = content.get("features")
    if not content.get("label") or not isinstance(groups, list) or not all(map(_is_feature_group, groups)):
        raise SettingsError(
            "a recipe needs `label`, and `features`: a list of items with `columns` and `operators`."
        )
    if any(isinstance(value, bool) for value in _as_list(content.get("positive"))):
        raise SettingsError(
            "YAML reads an unquoted yes, no, on or off as true or false. Put `positive` in quotes."
        )
    features = Columns((), tuple(map(_side_table, _as_list(content.get("join")))))
    for group in groups:
        listed = _as_list(group["columns"])
        columns = Columns.named(
            [list(map(str, item)) if isinstance(item, list) else str(item) for item in listed]
        )
        for step in _as_list(group.get("operators")):
            columns >>= _parse_operator(step)
        features += columns
    names = {
        field: list(map(str, _as_list(content[field])))
        for field in ("label", "regression_labels", "keep", "names")
        if field in content
    }
    texts = {
        field: str(content[field]) for field in ("separator", "weight") if content.get(field) is not None
    }
    others = {field: value for field, value in content.items() if field != "join"}
    return Workflow(**{**others, **names, **texts, "features": features})


def _side_table(item: Any) -> SideTable:
    """Reads the side table that an item of a YAML recipe's `join` describes."""
    if not isinstance(item, dict) or item.keys() - {"table_key", "columns"} != {"file", "key"}:
        raise SettingsError(
            "each item of `join` needs `file` and `key`, and may have `table_key` and `columns`."
        )
    return JoinExternal(item["file"], item["key"], item.get("table_key"), item.get("columns")).read()


def _is_feature_group(group: Any) -> bool:
    return isinstance(group, dict) and "columns" in group and group.keys() <= {"columns", "operators"}


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _parse_operator(step: Any) -> Step:
    """Builds an operator from its YAML form, such as `Normalize` or `Clip: {min_value: 0}`."""
    if isinstance(step, dict) and len(step) == 1:
        name, arguments = next(iter(step.items()))
    else:
        name = str(step)
        arguments = None
    if name not in STEPS:
        raise SettingsError(
            f"there is no operator {name!r}.{suggestion(str(name), STEPS)}",
            f"Choose from {listing(STEPS)}.",
        )
    try:
        return STEPS[name](**arguments or {})
    except TypeError:
        taken = listing(field.name for field in fields(STEPS[name]))
        raise SettingsError(f"{name} takes the arguments {taken}, not {arguments!r}.") from None
