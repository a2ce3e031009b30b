"""The whole job on a synthetic click log: `python examples/demo.py FOLDER`."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from ctrforge.data import criteo


def ctrforge(*arguments: object) -> dict[str, Any]:
    words = [str(argument) for argument in arguments]
    print(f"\n$ ctrforge {shlex.join(words)}", flush=True)
    return json.loads(subprocess.check_output([sys.executable, "-m", "ctrforge", *words, "--json"]))


def print_serving_lines(model: Path, rows: Path) -> None:
    """Prints the commands that serve the model and score the first row, of which they send six fields."""
    with open(rows) as stream:
        row = dict(zip(criteo.COLUMNS, stream.readline().rstrip("\n").split("\t"), strict=True))
    body = json.dumps({"instances": [{name: row[name] for name in ("I1", "I2", "I3", "C1", "C2", "C3")}]})
    program = os.path.relpath(Path(sys.executable).with_name("ctrforge"))
    print("\nTo serve the model, and then to score a row from another terminal:\n")
    print(f"  {shlex.join([program, 'serve', '--model_dir', str(model)])}")
    print(f"  {shlex.join(['curl', 'http://127.0.0.1:8080/predict', '--data', body])}")


def main(folder: Path) -> None:
    log, test, model = (folder / name for name in ("log.tsv", "test.tsv", "model"))
    ctrforge("generate", "--rows", 120_000, "--output", log, "--seed", 1)
    best = ctrforge("generate", "--rows", 30_000, "--output", test, "--seed", 2)["best_auc"]
    ctrforge(
        "auto", "--preset", "criteo", "--train", log, "--model_dir", model, "--time_limit", 90, "--restart"
    )
    result = ctrforge("evaluate", "--model_dir", model, "--data", test)
    print(f"\nOn {result['rows']:,} synthetic test rows: AUC {result['auc']:.4f}; best possible {best:.4f}")
    print_serving_lines(model, test)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
