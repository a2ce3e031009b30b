"""The trainer's settings."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ctrforge.engines import EngineSettings
from ctrforge.engines.interface import Compression, PrecisionName
from ctrforge.errors import SettingsError
from ctrforge.io.paths import local_path
from ctrforge.metrics.monitor import Monitor
from ctrforge.optimizer import Optimizer, OptimizerKind, UpdateType
from ctrforge.runtime.environment import vertex_folder
from ctrforge.settings import setting

CHECKPOINTS_IN_MODEL = "checkpoints"
_OPTIMIZERS_WITH = {
    "beta1": ["adam"],
    "beta2": ["adam"],
    "epsilon": ["adam", "adagrad"],
    "momentum": ["momentum", "nesterov"],
}


@dataclass(frozen=True, kw_only=True)
class TrainSettings(EngineSettings):
    train_data: str = setting(help="the training dataset's folder or file list", short="t")
    valid_data: str = setting(help="the validation dataset's folder or file list", short="v")
    model_dir: str | None = setting(
        None, help="where the model goes (default: $AIP_MODEL_DIR, else /tmp/saved_model)"
    )
    checkpoint_dir: str | None = setting(
        None, help="where checkpoints go (default: $AIP_CHECKPOINT_DIR, else checkpoints/ in --model_dir)"
    )
    tensorboard_dir: str | None = setting(
        None, help="where TensorBoard's events go (default: $AIP_TENSORBOARD_LOG_DIR, else nowhere)"
    )
    model: Any = setting(
        None,
        help="deepfm (default), dlrm, dcn, dcnv2, wdl, mlp, neumf, gmf, module:function or file.py:function",
    )
    init_from: str | None = setting(None, help="a saved model, or HugeCTR's own files, to continue from")
    dry_run: bool = setting(False, help="only check and summarise; with --engine hugectr, print its script")
    model_name: str | None = setting(None, help="names the model's files (default: the function's name)")
    model_args: dict[str, Any] | None = setting(
        None, help="the model's arguments as a JSON object; each is also a flag, unless that name is taken"
    )
    dropout_rate: float | None = setting(None, help="another name for the model's `dropout`", minimum=0)

    regression: bool = setting(False, help="the labels are quantities, though the dataset doesn't say so")
    log_target: bool = setting(
        False, help="regression: learn log(1 + label); scores stay in the label's units"
    )
    negative_samples: int | None = setting(
        None, help="ranking: items drawn for each pair, afresh in each epoch (default: 8)", minimum=1
    )
    topk: int | None = setting(None, help="ranking: the K of HR@K and NDCG@K (default: 10)", minimum=1)

    optimizer: OptimizerKind = setting("adam", help="for both dense layers and embeddings")
    update_type: UpdateType = setting("global", help="global keeps moving absent keys by their momentum")
    beta1: float | None = setting(None, help="Adam's (default: 0.9)")
    beta2: float | None = setting(None, help="Adam's (default: 0.999)")
    epsilon: float | None = setting(None, help="Adam's or AdaGrad's (default: 1e-7)", minimum=1e-15)
    momentum: float | None = setting(None, help="of momentum or nesterov (default: 0.9)")
    lr: float | None = setting(None, help="the learning rate (default: 0.001; for ranking, 0.005)", minimum=0)
    warmup_steps: int = setting(0, help="the rate rises linearly over this many steps", minimum=0)
    decay_start: int | None = setting(
        None,
        help="the step after which the rate decays; 0 for never (default: 0, but for ranking)",
        minimum=0,
    )
    decay_steps: int | None = setting(None, help="how many steps the decay takes", minimum=1)
    decay_power: float = setting(2.0, help="1 is a linear decay", minimum=1)
    end_lr: float = setting(0.0, help="the rate never decays below this", minimum=0)
    scale_lr: Literal["none", "linear", "sqrt"] = setting(
        "none", help="multiplies the rate by the count of GPUs, or by its root"
    )
    per_gpu_batch_size: int | None = setting(
        None, help="rows in a batch on each GPU (default: 2048; for ranking, 4096)", short="b", minimum=1
    )
    batch_size: int | None = setting(
        None, help="in its place: rows in a batch on all GPUs together", minimum=1
    )
    accumulate_batches: int = setting(1, help="batches whose gradients make one step", minimum=1)
    compile: bool = setting(False, help="train on the reference path under torch.compile")
    precision: PrecisionName = setting("fp32", help="of the dense layers in training")
    loss_scale: float | None = setting(
        None, help="with fp16, a fixed scale (default: a dynamic one)", minimum=1
    )
    compression: Compression = setting("none", help="of the dense gradients between ranks")
    compression_rank: int | None = setting(None, help="PowerSGD's matrix rank (default: 4)", minimum=1)
    seed: int = setting(0, help="decides initial weights, dropout and the order of rows", minimum=0)
    shuffle: bool | None = setting(None, help="a new order of rows each epoch (default: if the engine can)")

    max_iter: int = setting(0, help="stop after this many steps; 0 is unset", short="i", minimum=0)
    num_epochs: int = setting(0, help="stop after this many epochs; 0 is unset", minimum=0)
    patience: int | None = setting(
        None,
        help="stop after this many evaluations without a gain (default: 4 if no length is set)",
        minimum=1,
    )
    metric: str | None = setting(
        None, help="picks the best model, stops the run and goes to tuning (default: auc, rmse or hr@K)"
    )
    target: float | None = setting(None, help="stop once the metric reaches this")
    keep: Literal["best", "last"] = setting("best", help="which evaluated model to save")
    eval_interval: int | None = setting(
        None,
        help="steps between evaluations; 0 for the end only (default: by the data's size)",
        short="r",
        minimum=0,
    )
    eval_start: int = setting(0, help="no evaluation before this step", minimum=0)
    eval_start_epoch: float = setting(0.0, help="none before this many epochs", minimum=0)
    eval_batch_size: int | None = setting(
        None, help="rows in an evaluated batch, on all GPUs together (default: as in training)", minimum=1
    )
    max_eval_batches: int = setting(300, help="caps each evaluation during training; 0 for no cap", minimum=0)
    eval_batches: int = setting(0, help="caps the saved model's evaluation; 0 for no cap", minimum=0)
    display_interval: int = setting(200, help="steps between progress lines; 0 for none", minimum=0)
    throughput_warmup: int | None = setting(
        None, help="steps after each start that throughput leaves out (default: 10)", minimum=0
    )
    profile: bool = setting(False, help="trace a few steps after that warm-up, into profile/ in the model")
    profile_steps: int | None = setting(None, help="how many (default: 5)", minimum=1)
    run_name: str | None = setting(
        None, help="in the event log and the trackers (default: the model's and the time)"
    )
    mlflow_experiment: str | None = setting(None, help="report to MLflow, in this experiment")
    mlflow_uri: str | None = setting(None, help="report to MLflow there (default: $MLFLOW_TRACKING_URI)")
    wandb_project: str | None = setting(None, help="report to Weights & Biases, in this project")

    snapshot_interval: int = setting(
        0, help="steps between checkpoints that are kept as models; 0 for none", short="s", minimum=0
    )
    checkpoint_minutes: float = setting(10.0, help="time between checkpoints; 0 for none", minimum=0)
    preflight: bool = setting(
        True, help="after the first step, try saving, loading and scoring the model, and stop if that fails"
    )
    restart: bool = setting(
        False, help="delete the checkpoints and start afresh, even if the run has finished"
    )

    schema: str | None = setting(None, help="a schema.pbtxt to use in place of the datasets' own")
    slot_size_array: tuple[int, ...] = setting(
        (), help="each categorical column's count of ids (default: the dataset's)", minimum=1
    )
    num_dense_features: int | None = setting(None, help="checked against the dataset", minimum=0)
    num_sparse_features: int | None = setting(None, help="checked against the dataset", minimum=0)
    nnz_per_slot: int | None = setting(None, help="the most keys that a slot may hold in one row", minimum=1)
    workspace_size_per_gpu: int | None = setting(
        None, help="the most megabytes that a table's rows may take, with optimizer state", minimum=1
    )
    num_workers: int = setting(12, help="the most threads that decode training data", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size and self.per_gpu_batch_size:
            raise SettingsError(
                "--batch_size and --per_gpu_batch_size each decide the other. Give one of them."
            )
        if self.loss_scale and self.precision != "fp16":
            raise SettingsError("--loss_scale applies to --precision fp16 only. Leave it out.")
        if self.compression_rank and self.compression != "powersgd":
            raise SettingsError("--compression_rank applies to --compression powersgd only. Leave it out.")
        if bool(self.decay_start) != bool(self.decay_steps) or (
            not self.decay_start and (self.end_lr or self.decay_power != 2)
        ):
            raise SettingsError("a decay needs both --decay_start and --decay_steps.")
        if self.eval_interval == 0 and not (self.max_iter or self.num_epochs):
            raise SettingsError(
                "with --eval_interval 0 nothing would end the run. Add --max_iter or --num_epochs."
            )
        if self.eval_interval == 0 and self.patience:
            raise SettingsError("--patience counts evaluations, and --eval_interval 0 makes none. Drop one.")
        if self.eval_interval == 0 and (self.target is not None or self.eval_start or self.eval_start_epoch):
            raise SettingsError(
                "--target and --eval_start need evaluations, and --eval_interval 0 makes none."
            )
        if self.profile_steps and not self.profile:
            raise SettingsError("--profile_steps applies with --profile only. Add that.")
        if (
            self.metric
            and (topk := Monitor.named(self.metric, "--metric", self.target).topk)
            and self.topk not in (None, topk)
        ):
            raise SettingsError(f"--metric {self.metric} and --topk {self.topk} disagree. Leave --topk out.")
        self.chosen_optimizer()
        if self.model_name is not None and not is_model_name(self.model_name):
            raise SettingsError(
                f"--model_name {self.model_name!r} can't name files. Use up to 100 letters, digits, dots, "
                "hyphens and underscores, and neither `manifest` nor `metrics`."
            )

    @property
    def model_location(self) -> str:
        return (
            (vertex_folder("model_dir") or "/tmp/saved_model") if self.model_dir is None else self.model_dir
        )

    @cached_property
    def model_folder(self) -> Path:
        return local_path(self.model_location)

    @property
    def checkpoint_location(self) -> str:
        default = vertex_folder("checkpoint_dir") or os.path.join(self.model_location, CHECKPOINTS_IN_MODEL)
        return default if self.checkpoint_dir is None else self.checkpoint_dir

    @cached_property
    def checkpoint_folder(self) -> Path:
        return local_path(self.checkpoint_location)

    @property
    def continues_in_place(self) -> bool:
        return (
            self.init_from is not None and local_path(self.init_from).resolve() == self.model_folder.resolve()
        )

    def chosen_optimizer(self) -> Optimizer:
        given = {name: getattr(self, name) for name in _OPTIMIZERS_WITH if getattr(self, name) is not None}
        for name in given:
            if self.optimizer not in (kinds := _OPTIMIZERS_WITH[name]):
                raise SettingsError(
                    f"--{name} applies to --optimizer {' and '.join(kinds)} only. Leave it out."
                )
        return Optimizer(self.optimizer, self.update_type, **given)


def is_model_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]{0,99}", name)) and name.lower() not in ("manifest", "metrics")
