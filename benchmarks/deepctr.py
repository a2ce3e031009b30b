"""DeepCTR-Torch's DeepFM. As a script, the whole job with pandas, on the recipe of our `criteo` preset.

python -m benchmarks.deepctr TRAIN.tsv VALID.tsv TARGET_AUC MKL|oneDNN
"""

import sys
import types
from collections.abc import Callable, Sequence

import torch

from benchmarks.onednn import on_onednn

BATCH, MOST_EPOCHS, EVALUATIONS_PER_EPOCH = 2048, 5, 4


def deepctr_stepper(
    sizes: Sequence[int],
) -> tuple[torch.nn.Module, Callable[[torch.Tensor, torch.Tensor], None]]:
    """Without `fit`, whose loader is slower, without its regularisers, and with a fused Adam."""
    # The real module asks the network for the latest version.
    sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)
    from deepctr_torch.inputs import DenseFeat, SparseFeat
    from deepctr_torch.models import DeepFM

    columns = [*(SparseFeat(f"C{n}", size, 10) for n, size in enumerate(sizes)), DenseFeat("counts", 13)]
    model = DeepFM(columns, columns, dnn_hidden_units=(400, 400, 400), dnn_dropout=0.5, init_std=0.03)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(rows: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy(model(rows), labels).backward()
        optimizer.step()

    return model, step


def main(train_file: str, valid_file: str, target: float) -> int:
    import numpy as np
    import pandas as pd
    from sklearn.metrics import roc_auc_score

    counts, categories = list(range(1, 14)), list(range(14, 40))
    frames = [
        pd.read_csv(file, sep="\t", header=None, dtype=dict.fromkeys(categories, "category"))
        for file in (train_file, valid_file)
    ]
    sizes = []
    for name in categories:
        seen = frames[0][name].value_counts()
        known = list(seen.index[seen >= 10])
        sizes.append(len(known) + 2)
        for frame in frames:
            frame[name] = np.where(frame[name].isna(), 0, frame[name].cat.set_categories(known).cat.codes + 2)
    logs = [np.log1p(frame[counts].fillna(0).clip(lower=0)) for frame in frames]
    scaled = [(own - logs[0].mean()) / logs[0].std() for own in logs]
    rows, valid = (
        torch.tensor(np.c_[f[categories], s], dtype=torch.float32)
        for f, s in zip(frames, scaled, strict=True)
    )
    labels = torch.tensor(frames[0][[0]].to_numpy(), dtype=torch.float32)
    model, step = deepctr_stepper(sizes)
    batches = [batch for _ in range(MOST_EPOCHS) for batch in torch.randperm(len(rows)).split(BATCH)]
    for number, batch in enumerate(batches, start=1):
        step(rows[batch], labels[batch])
        if number % -(-len(rows) // (BATCH * EVALUATIONS_PER_EPOCH)) == 0:
            with torch.no_grad():
                auc = roc_auc_score(frames[1][0], torch.cat(list(map(model.eval(), valid.split(BATCH)))))
            model.train()
            print(f"step {number}: AUC {auc:.4f}")
            if auc >= target:
                return 0
    return 1


if __name__ == "__main__":
    sys.exit(
        {"MKL": main, "oneDNN": on_onednn(main)}[sys.argv[4]](sys.argv[1], sys.argv[2], float(sys.argv[3]))
    )
