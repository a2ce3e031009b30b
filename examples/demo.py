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
    train, valid, data, model = (folder / name for name in ("train.tsv", "valid.tsv", "data", "model"))
    ctrforge("generate", "--rows", 120_000, "--output", train, "--seed", 1)
    best = ctrforge("generate", "--rows", 30_000, "--output", valid, "--seed", 2)["best_auc"]
    ctrforge("preprocess", "--preset", "criteo", "--train", train, "--valid", valid, "--output", data)
    ctrforge("train", "--train_data", data / "train", "--valid_data", data / "valid", "--model_dir", model)
    result = ctrforge("evaluate", "--model_dir", model, "--data", data / "valid")
    print(
        f"\nOn {result['rows']:,} synthetic validation rows: AUC {result['auc']:.4f}; "
        f"best possible {best:.4f}"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
