"""Builds study files."""

import yaml

METRICS = [{"metricId": "AUC", "goal": "MAXIMIZE"}]


def ranged(name, low, high, kind="double", **more):
    return {"parameterId": name, f"{kind}ValueSpec": {"minValue": low, "maxValue": high}, **more}


def listed(name, *values, **more):
    kind = "categorical" if isinstance(values[0], str) else "discrete"
    return {"parameterId": name, f"{kind}ValueSpec": {"values": list(values)}, **more}


def by_model(**children):
    conditions = [
        {"parameterSpec": child, "parentCategoricalValues": {"values": [model]}}
        for model, child in children.items()
    ]
    return listed("model", *children, conditionalParameterSpecs=conditions)


def write_study(folder, *parameters, **fields):
    (folder / "study.yaml").write_text(
        yaml.safe_dump({"metrics": METRICS, "parameters": list(parameters), **fields})
    )
    return str(folder / "study.yaml")
