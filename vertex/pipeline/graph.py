"""Compiles a pipeline's steps with kfp, into the spec that Vertex AI Pipelines runs."""

import importlib.util
from collections.abc import Sequence
from typing import Any

from ctrforge.errors import missing_extra


# kfp copies this function's source into the container's command, so it imports what it needs.
def step(name: str, plan: str, argument: str) -> str:
    from vertex.pipeline.steps import run_step

    return run_step(name, plan, argument)


def compile_pipeline(steps: Sequence[str], image: str) -> dict[str, Any]:
    """The steps in a row, each of which gets what the one before has returned."""
    if importlib.util.find_spec("kfp") is None:
        raise missing_extra("`ctrforge vertex pipeline`", "pipeline")
    from google.protobuf import json_format
    from kfp import dsl

    component = dsl.component(step, base_image=image, install_kfp_package=False)

    def ctrforge(plan: str, date: str = ""):  # type: ignore[no-untyped-def]
        argument = date
        for name in steps:
            task = component(name=name, plan=plan, argument=argument).set_display_name(name)
            # The cache goes by parameter values, so tomorrow's run would get today's model.
            argument = task.set_caching_options(False).output

    return json_format.MessageToDict(dsl.pipeline(ctrforge, name="ctrforge").pipeline_spec)
