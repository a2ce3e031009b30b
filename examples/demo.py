"""The whole job on a synthetic click log: `python examples/demo.py FOLDER`."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any


def ctrforge(*arguments: object) -> dict[str, Any]:
    words = [str(argument) for argument in arguments]
    print(f"\n$ ctrforge {shlex.join(words)}", flush=True)
    return json.loads(subprocess.check_output([sys.executable, "-m", "ctrforge", *words, "--json"]))


def main(folder: Path) -> None:
    log, test, model = (folder / name for name in ("log.tsv", "test.tsv", "model"))
    ctrforge("generate", "--rows", 120_000, "--output", log, "--seed", 1)
    best = ctrforge("generate", "--rows", 30_000, "--output", test, "--seed", 2)["best_auc"]
    ctrforge(
        "auto", "--preset", "criteo", "--train", log, "--model_dir", model, "--time_limit", 90, "--restart"
    )
    result = ctrforge("evaluate", "--model_dir", model, "--data", test)
    print(f"\nOn {result['rows']:,} synthetic test rows: AUC {result['auc']:.4f}; best possible {best:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
