"""A script that fits the columns in plan.json with NVTabular, and writes the statistics to learned.json.

It runs in NVTabular's environment, where ctrforge may not be installed.
"""

import json
from pathlib import Path
from typing import Any

import nvtabular
from merlin.core.compat import HAS_GPU, device_mem_size


def connect(plan: dict[str, Any]) -> Any:
    """Opens the Dask client that NVTabular will use, or returns None to work in this process."""
    from distributed import Client

    if plan["scheduler"]:
        return Client(plan["scheduler"])
    if not HAS_GPU:
        return None
    from dask_cuda import LocalCUDACluster

    total = device_mem_size(kind="total")
    limit, pool = (int(plan[fraction] * total) for fraction in ("device_limit_frac", "device_pool_frac"))
    # RMM takes multiples of 256 bytes.
    sizes = {"device_memory_limit": limit, "rmm_pool_size": pool - pool % 256}
    return Client(LocalCUDACluster(host="127.0.0.1", dashboard_address=None, **sizes))


def fit(name: str, column: dict[str, Any], plan: dict[str, Any]) -> dict[str, Any]:
    """Fits one column's operators, and returns their statistics under keys of the form `name.position`."""
    operators = {
        step["position"]: getattr(nvtabular.ops, step["operator"])(**step["arguments"])
        for step in column["steps"]
    }
    features: Any = [name]
    for operator in operators.values():
        features >>= operator
    data = nvtabular.Dataset(
        column["file"], engine="parquet", part_mem_fraction=plan["part_mem_fraction"], cpu=not HAS_GPU
    )
    nvtabular.Workflow(features).fit(data)
    learned: dict[str, Any] = {}
    for position, operator in operators.items():
        if hasattr(operator, "means"):
            learned[f"{name}.{position}"] = float(operator.means[name]), float(operator.stds[name])
        elif hasattr(operator, "medians"):
            learned[f"{name}.{position}"] = float(operator.medians[name])
        else:  # Categorify has written its vocabulary to categories/
            learned[f"{name}.{position}"] = True
    return learned


if __name__ == "__main__":
    job = json.loads(Path("plan.json").read_text())
    client = connect(job)
    results = {
        key: value for name, column in job["columns"].items() for key, value in fit(name, column, job).items()
    }
    Path("learned.json").write_text(json.dumps(results))
    if client:
        client.close()
