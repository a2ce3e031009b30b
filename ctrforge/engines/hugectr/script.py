"""Writes the plain HugeCTR script that `train --engine hugectr --dry_run` prints."""

import os
from collections.abc import Mapping
from typing import Any

from ctrforge.engines.hugectr.calls import Call, Variable, argument_source, source
from ctrforge.engines.hugectr.lowering import ModelCalls, fit_arguments
from ctrforge.engines.hugectr.runtime import IMAGE
from ctrforge.engines.interface import ScriptOptions

_HEAD = f'''\
"""Written by `ctrforge train --engine hugectr --dry_run`, for {IMAGE}."""

import json
import math
import os

import hugectr
from mpi4py import MPI  # noqa: F401 (importing it initialises MPI)
'''

_SAVE = """
def save():
    os.makedirs(MODEL_DIR, exist_ok=True)
    model.save_params_to_files(prefix=PREFIX)
"""

_FIRST_RANK_ONLY = """\
    if MPI.COMM_WORLD.rank:  # mpirun starts this script once on each machine
        return
"""

_SAVE_GRAPH = """\
    model.graph_to_json(graph_config_file=PREFIX + '.json')
"""

_RESTORE_PROJECTIONS = """\
    # graph_to_json leaves projection_dim out.
    with open(PREFIX + '.json') as file:
        graph = json.load(file)
    for layer in graph['layers']:
        if layer['type'] == 'MultiCross' and layer['top'] in PROJECTIONS:
            layer['mc_param']['projection_dim'] = PROJECTIONS[layer['top']]
    with open(PREFIX + '.json', 'w') as file:
        json.dump(graph, file, indent=2, sort_keys=True)
"""

_EVALUATE_FIRST = """\
model.start_data_reading()
for _ in range(solver.max_eval_batches):
    model.eval()
value = dict(model.get_eval_metrics())[METRIC]
print('step', step, 'validation', METRIC, value)
if KEEP_BEST:
    best = -value if MINIMISE else value
    save()
"""

_LOOP = """
step, best, to_beat, misses = 0, -math.inf, -math.inf, 0
{first}while step != MAX_STEPS and misses != PATIENCE:
    steps = min(EVAL_INTERVAL, MAX_STEPS - step) if MAX_STEPS else EVAL_INTERVAL
    model.fit({fit})
    step += steps
    if step < EVAL_START and step != MAX_STEPS:
        continue
    for _ in range(solver.max_eval_batches):
        model.eval()
    value = dict(model.get_eval_metrics())[METRIC]
    print('step', step, 'validation', METRIC, value)
    score = -value if MINIMISE else value
    if KEEP_BEST and score > best:
        best = score
        save()
    if TARGET is not None and (value <= TARGET if MINIMISE else value >= TARGET):
        break
    to_beat, misses = (score + MIN_GAIN, 0) if score > to_beat else (to_beat, misses + 1)
if not KEEP_BEST:
    save()
"""


def write_script(
    calls: ModelCalls,
    options: ScriptOptions,
    projections: Mapping[str, int],
    scoring: tuple[Call, Mapping[str, Any]] | None,
) -> str:
    """Returns the source of a script that builds, trains, saves and evaluates the model.

    `scoring` is the call that creates an InferenceSession, with the arguments of its `evaluate`. It is None
    for a script that runs on several machines, which does not score.
    """
    ending = []
    if scoring:
        ending = [
            "del model  # frees the GPUs",
            f"session = {source(scoring[0])}",
            f"auc = session.evaluate({argument_source(scoring[1])})",
            "print('AUC of the saved model', auc)",
        ]
    constants = {
        "MODEL_DIR": os.fspath(options.folder),
        "PREFIX": os.fspath(options.folder / options.files.name),
        "MAX_STEPS": options.max_steps,
        "EVAL_INTERVAL": options.eval_interval or options.max_steps,
        "EVAL_START": options.eval_start,
        "METRIC": "AverageLoss" if options.monitor.metric == "logloss" else "AUC",
        "MINIMISE": options.monitor.is_minimised,
        "TARGET": options.monitor.target,
        "PATIENCE": options.patience,
        "MIN_GAIN": options.min_gain,
        "KEEP_BEST": options.keep_best,
        **({"PROJECTIONS": projections} if projections else {}),
    }
    return "\n".join(
        [
            _HEAD if projections else _HEAD.replace("import json\n", ""),
            *(f"{name} = {source(value)}" for name, value in constants.items()),
            "",
            *(f"{name} = {source(call)}" for name, call in calls.definitions.items()),
            *(f"model.add({source(layer)})" for layer in calls.layers),
            "model.compile()",
            *(f"model.{method}({source(files)})" for method, files in calls.loads.items()),
            *(f"model.freeze_embedding({', '.join(map(source, names))})" for names in calls.freezes),
            "model.summary()\n",
            _SAVE
            + ("" if scoring else _FIRST_RANK_ONLY)
            + _SAVE_GRAPH
            + (_RESTORE_PROJECTIONS if projections else ""),
            _LOOP.format(
                first=_EVALUATE_FIRST if options.evaluate_first else "",
                fit=argument_source(fit_arguments(Variable("steps")), "    "),
            ),
            *ending,
        ]
    )
