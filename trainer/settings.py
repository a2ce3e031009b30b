"""The settings of `ctrforge train` and of the `train` function."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from ctrforge.engines.interface import Compression, PrecisionName
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import SettingsError
from ctrforge.io.paths import local_path
from ctrforge.metrics.definitions import definition_of
from ctrforge.metrics.monitor import Monitor
from ctrforge.optimizer import Optimizer, OptimizerKind, UpdateType
from ctrforge.runtime.environment import vertex_folder
from ctrforge.settings import converted, setting
from trainer.label_weights import loss_weight_items, parse_loss_weights

CHECKPOINTS_IN_MODEL = "checkpoints"
# The optimizers to which each optimizer setting applies.
_OPTIMIZERS_BY_SETTING = {
    "beta1": ["adam"],
    "beta2": ["adam"],
    "epsilon": ["adam", "adagrad"],
    "momentum": ["momentum", "nesterov"],
}

_data = partial(setting, group="Data")
_output = partial(setting, group="Output")
_model = partial(setting, group="Model")
_task = partial(setting, group="Labels and tasks")
_optimizer = partial(setting, group="Optimizer")
_learning_rate = partial(setting, group="Learning rate")
_regularization = partial(setting, group="Regularization")
_batches = partial(setting, group="Batches and randomness")
_speed = partial(setting, group="Precision and speed")
_stopping = partial(setting, group="Stopping and model selection")
_evaluation = partial(setting, group="Evaluation")
_tracking = partial(setting, group="Progress, profiling and tracking")
_checkpoints = partial(setting, group="Checkpoints and checks")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(EngineSettings):
    """Every setting of a training run: data, model, optimizer, stopping, evaluation and checkpoints."""

    train_data: Sequence[Any] = _data(
        help="folder or file list of the preprocessed training dataset, or of several datasets whose "
        "workflows `preprocess --extend` made from one another",
        metavar="PATH",
        short="t",
        last_flag_wins=True,
    )
    valid_data: str = _data(
        help="folder or file list of the preprocessed validation dataset", metavar="PATH", short="v"
    )
    model_dir: str | None = _output(
        None,
        help="folder in which to save the model (default: $AIP_MODEL_DIR, else /tmp/saved_model)",
        metavar="DIR",
    )
    checkpoint_dir: str | None = _output(
        None,
        help="folder in which to save checkpoints (default: $AIP_CHECKPOINT_DIR, else checkpoints/ in "
        "--model_dir)",
        metavar="DIR",
    )
    tensorboard_dir: str | None = _output(
        None,
        help="folder in which to write TensorBoard's event files (default: $AIP_TENSORBOARD_LOG_DIR, else "
        "they are not written)",
        metavar="DIR",
    )
    model: Any = _model(
        None,
        help="model to train: deepfm, dlrm, dcn, dcnv2, wdl, finalmlp, fm, logistic, mlp, neumf, gmf, "
        "din, bst, mmoe, esmm, or your own as module:function or file.py:function (default: deepfm)",
        metavar="MODEL",
    )
    init_from: str | None = _model(
        None,
        help="start from the weights in this folder, which holds a saved model or HugeCTR's own files",
        metavar="DIR",
    )
    dry_run: bool = _checkpoints(
        False,
        help="check the settings and data and summarise the model, without training; with --engine hugectr, "
        "also print the equivalent HugeCTR script",
    )
    model_name: str | None = _output(
        None,
        help="prefix of the saved model's file names (default: the model function's name)",
        metavar="NAME",
    )
    model_args: dict[str, Any] | None = _model(
        None,
        help="arguments of the model function, as a JSON object; each argument is also a flag, unless the "
        "trainer has a flag of that name",
        metavar="JSON",
    )
    dropout_rate: float | None = _model(
        None,
        help="probability of dropping a hidden unit in training; another name for the model's `dropout` "
        "argument",
        minimum=0,
    )

    regression: bool = _task(
        False, help="train a regression on the labels, even if the dataset doesn't mark them as quantities"
    )
    regression_labels: Sequence[Any] = _task(
        (),
        help="those of several labels that are quantities, if the dataset doesn't mark them so",
        metavar="COLUMN",
    )
    log_target: bool = _task(
        False, help="learn log(1 + label) of each quantity; scores are converted back to the label's units"
    )
    loss_weights: Sequence[Any] = _task(
        (),
        help="how much the named labels count in the loss and its gradient (default: the model's, which the "
        "log shows)",
        metavar="LABEL=X",
        last_flag_wins=True,
    )
    negative_samples: int | None = _task(
        None,
        help="in ranking, how many negative items are drawn for each user-item pair, afresh in each epoch "
        "(default: 8)",
        minimum=1,
    )
    topk: int | None = _task(
        None, help="in ranking, the cut-off K of the metrics HR@K and NDCG@K (default: 10)", minimum=1
    )

    optimizer: OptimizerKind = _optimizer(
        "adam", help="optimizer of both the dense layers and the embeddings"
    )
    update_type: UpdateType = _optimizer(
        "global",
        help="which embedding rows a step updates: local updates only the rows in the batch, and global also"
        " moves the other rows by their momentum",
    )
    beta1: float | None = _optimizer(None, help="decay rate of Adam's first moment (default: 0.9)")
    beta2: float | None = _optimizer(None, help="decay rate of Adam's second moment (default: 0.999)")
    epsilon: float | None = _optimizer(
        None,
        help="small constant in the denominator of Adam's or AdaGrad's update (default: 1e-7)",
        minimum=1e-15,
    )
    momentum: float | None = _optimizer(
        None, help="momentum factor of the momentum and nesterov optimizers (default: 0.9)"
    )
    lr: float | None = _learning_rate(
        None, help="learning rate (default: 0.001; for ranking and for sequence models, 0.005)", minimum=0
    )
    embedding_lr: float | None = _learning_rate(
        None,
        help="learning rate of the embedding tables, which warms up and decays in step with --lr (default: "
        "--lr)",
        minimum=0,
    )
    warmup_steps: int = _learning_rate(
        0, help="number of steps over which the learning rate rises linearly from 0 to --lr", minimum=0
    )
    decay_start: int | None = _learning_rate(
        None,
        help="step after which the learning rate starts to decay; 0 means no decay (default: no decay; for "
        "ranking, a linear decay over the run)",
        minimum=0,
    )
    decay_steps: int | None = _learning_rate(
        None, help="number of steps over which the learning rate decays, after --decay_start", minimum=1
    )
    decay_power: float = _learning_rate(
        2.0, help="exponent of the learning rate's polynomial decay; 1 gives a linear decay", minimum=1
    )
    end_lr: float = _learning_rate(0.0, help="lowest learning rate that the decay may reach", minimum=0)
    scale_lr: Literal["none", "linear", "sqrt"] = _learning_rate(
        "none", help="multiply the learning rate by the number of GPUs (linear) or by its square root (sqrt)"
    )
    embedding_l2: float = _regularization(
        0.0,
        help="strength of the L2 penalty on embeddings: a row in the batch gets this number, times the steps "
        "since it was last in a batch, times its weights, added to the gradient of the batch's mean loss",
        minimum=0,
    )
    weight_decay: float = _regularization(
        0.0,
        help="decoupled weight decay, as in AdamW: each step shrinks the dense layers' weight matrices by "
        "this number times the learning rate",
        minimum=0,
    )
    ema_decay: float = _regularization(
        0.0,
        help="evaluate and save an exponential moving average of all weights with this decay, such as 0.99; "
        "0 keeps no average",
        minimum=0,
    )
    embedding_init: float | None = _regularization(
        None,
        help="new embedding rows start uniformly within plus or minus this value (default: 0.05, unless the "
        "model chooses otherwise)",
        minimum=0,
    )
    per_gpu_batch_size: int | None = _batches(
        None,
        help="rows in a training batch on each GPU (default: 2048; for ranking, 4096; for sequence models, "
        "1024)",
        short="b",
        minimum=1,
    )
    batch_size: int | None = _batches(
        None,
        help="rows in a training batch over all GPUs together; an alternative to --per_gpu_batch_size",
        minimum=1,
    )
    accumulate_batches: int = _batches(
        1, help="number of batches whose gradients are accumulated into one optimizer step", minimum=1
    )
    compile: bool = _speed(
        False,
        help="train with plain PyTorch operations under torch.compile, in place of ctrforge's kernels; "
        "this needs a C++ compiler",
    )
    precision: PrecisionName = _speed(
        "fp32", help="floating-point format in which the dense layers are trained"
    )
    loss_scale: float | None = _speed(
        None,
        help="fixed factor by which the loss is scaled under --precision fp16 (default: dynamic scaling)",
        minimum=1,
    )
    compression: Compression = _speed(
        "none", help="how the dense layers' gradients are compressed when training processes exchange them"
    )
    compression_rank: int | None = _speed(
        None,
        help="rank of the low-rank approximation that --compression powersgd sends (default: 4)",
        minimum=1,
    )
    seed: int = _batches(
        0, help="random seed for the initial weights, dropout and the order of rows", minimum=0
    )
    shuffle: bool | None = _batches(
        None, help="shuffle the training rows in each epoch (default: true if the engine can shuffle)"
    )

    max_iter: int = _stopping(
        0, help="stop training after this many steps; 0 sets no limit", short="i", minimum=0
    )
    num_epochs: int = _stopping(0, help="stop training after this many epochs; 0 sets no limit", minimum=0)
    patience: int | None = _stopping(
        None,
        help="stop early after this many evaluations in a row that don't improve --metric (default: 4 if the"
        " run has no limit on steps or epochs; for sequence models, enough for 1,000 steps)",
        minimum=1,
    )
    metric: str | None = _stopping(
        None,
        help="validation metric that picks the best model, drives early stopping and is reported to a tuning"
        " study (default: auc; for regression, rmse; for ranking, hr@K)",
        metavar="NAME",
    )
    target: float | None = _stopping(
        None, help="stop training once --metric reaches this value on the validation data"
    )
    keep: Literal["best", "last"] = _stopping(
        "best", help="save the model of the best evaluation, or the model of the last step"
    )
    group_by: str | None = _evaluation(
        None,
        help="also measure AUC within each value of this column of the validation data, such as the user; "
        "--metric group_auc needs it",
        metavar="COLUMN",
    )
    calibrate: bool = _evaluation(
        False,
        help="after training, fit a scale and a shift of the model's logits on the validation data, and save "
        "them in the model",
    )
    eval_interval: int | None = _evaluation(
        None,
        help="steps between evaluations on the validation data; 0 evaluates only at the end (default: chosen"
        " from the datasets' sizes)",
        short="r",
        minimum=0,
    )
    eval_start: int = _evaluation(0, help="skip the evaluations before this step", minimum=0)
    eval_start_epoch: float = _evaluation(
        0.0, help="skip the evaluations until this many epochs have been trained", minimum=0
    )
    eval_batch_size: int | None = _evaluation(
        None,
        help="rows in an evaluation batch over all GPUs together (default: the training batch size)",
        minimum=1,
    )
    max_eval_batches: int = _evaluation(
        300,
        help="maximum number of batches in each evaluation during training; 0 uses all validation rows",
        minimum=0,
    )
    eval_batches: int = _evaluation(
        0,
        help="maximum number of batches in the final evaluation of the saved model; 0 uses all validation "
        "rows",
        minimum=0,
    )
    display_interval: int = _tracking(
        200, help="steps between log lines that show the loss and speed; 0 turns them off", minimum=0
    )
    throughput_warmup: int | None = _tracking(
        None,
        help="number of steps, after starting or resuming, that are left out of the measured throughput "
        "(default: 10)",
        minimum=0,
    )
    profile: bool = _tracking(
        False,
        help="record a profiler trace of a few steps after --throughput_warmup, in profile/ in --model_dir",
    )
    profile_steps: int | None = _tracking(
        None, help="number of steps that --profile traces (default: 5)", minimum=1
    )
    run_name: str | None = _tracking(
        None,
        help="name of the run in the event log, TensorBoard, MLflow and Weights & Biases (default: the "
        "model's name and the start time)",
        metavar="NAME",
    )
    mlflow_experiment: str | None = _tracking(
        None, help="report the run to MLflow, in the experiment of this name", metavar="NAME"
    )
    mlflow_uri: str | None = _tracking(
        None,
        help="report the run to the MLflow server or folder at this URI (default: $MLFLOW_TRACKING_URI)",
        metavar="URI",
    )
    wandb_project: str | None = _tracking(
        None, help="report the run to Weights & Biases, in the project of this name", metavar="NAME"
    )

    snapshot_interval: int = _checkpoints(
        0,
        help="steps between snapshots, which are checkpoints that stay after the run and open as models; 0 "
        "takes none",
        short="s",
        minimum=0,
    )
    checkpoint_minutes: float = _checkpoints(
        10.0,
        help="minutes between the checkpoints from which an interrupted run resumes; 0 turns them off",
        minimum=0,
    )
    preflight: bool = _checkpoints(
        True, help="after the first step, try saving, loading and scoring the model, and stop if that fails"
    )
    restart: bool = _checkpoints(
        False,
        help="delete the checkpoints and train from the first step, even if the run has finished before",
    )

    schema: str | None = _data(
        None,
        help="schema.pbtxt file that describes the columns, used in place of the datasets' own",
        metavar="FILE",
    )
    slot_size_array: tuple[int, ...] = _data(
        (),
        help="number of ids (cardinality) of each categorical column, in order (default: read from the "
        "dataset)",
        metavar="N",
        minimum=1,
    )
    num_dense_features: int | None = _data(
        None,
        help="expected number of continuous columns; a dataset with another number is refused",
        minimum=0,
    )
    num_sparse_features: int | None = _data(
        None,
        help="expected number of categorical columns; a dataset with another number is refused",
        minimum=0,
    )
    nnz_per_slot: int | None = _data(
        None,
        help="maximum number of ids that a list column may hold in one row; longer lists are refused",
        minimum=1,
    )
    workspace_size_per_gpu: int | None = _model(
        None,
        help="maximum megabytes on each GPU for an embedding table and its optimizer state (default: enough "
        "for every id)",
        metavar="MB",
        minimum=1,
    )
    num_workers: int = _data(
        12, help="maximum number of threads that read and decode the training data", minimum=1
    )

    def __post_init__(self) -> None:
        # One path is never divided, as it may hold spaces and commas.
        paths = self.train_data if isinstance(self.train_data, list | tuple) else [self.train_data]
        object.__setattr__(self, "train_data", [converted(path, str, "--train_data") for path in paths])
        names = (
            [self.regression_labels] if isinstance(self.regression_labels, str) else self.regression_labels
        )
        object.__setattr__(self, "regression_labels", names)
        object.__setattr__(self, "loss_weights", loss_weight_items(self.loss_weights))
        super().__post_init__()
        parse_loss_weights(self.loss_weights)
        if self.regression and self.regression_labels:
            raise SettingsError(
                "--regression makes all labels quantities, and --regression_labels only some.",
                "Give one of them.",
            )
        if not self.train_data:
            raise SettingsError("--train_data is an empty list. Give one dataset or more.")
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
            raise SettingsError("a decay of the learning rate needs both --decay_start and --decay_steps.")
        if self.eval_interval == 0 and not (self.max_iter or self.num_epochs):
            raise SettingsError(
                "with --eval_interval 0 nothing would end the run. Add --max_iter or --num_epochs."
            )
        if self.eval_interval == 0 and self.patience:
            raise SettingsError(
                "--patience counts evaluations, and --eval_interval 0 makes none. Drop one of the two flags."
            )
        if self.eval_interval == 0 and (self.target is not None or self.eval_start or self.eval_start_epoch):
            raise SettingsError(
                "--target and --eval_start need evaluations, and --eval_interval 0 makes none."
            )
        if self.profile_steps and not self.profile:
            raise SettingsError("--profile_steps applies with --profile only. Add --profile.")
        if self.metric:
            monitor = Monitor.named(self.metric, "--metric", self.target)
            if definition_of(monitor.metric).needs_groups and not self.group_by:
                raise SettingsError(
                    f"--metric {self.metric} needs groups of rows.",
                    "Add --group_by with a column such as the user.",
                )
            topk = monitor.topk
            if topk and self.topk not in (None, topk):
                raise SettingsError(
                    f"--metric {self.metric} and --topk {self.topk} disagree. Leave --topk out."
                )
        self.chosen_optimizer()  # checks the optimizer's settings
        if self.model_name is not None and not is_model_name(self.model_name):
            raise SettingsError(
                f"--model_name {self.model_name!r} can't name files. Use up to 100 letters, digits, dots, "
                "hyphens and underscores, and neither `manifest` nor `metrics`."
            )

    @property
    def model_location(self) -> str:
        """The path or gs:// URL of the model's folder, with the default filled in."""
        if self.model_dir is not None:
            return self.model_dir
        return vertex_folder("model_dir") or "/tmp/saved_model"

    @cached_property
    def model_folder(self) -> Path:
        """The local path through which the model's folder is read and written."""
        return local_path(self.model_location)

    @property
    def checkpoint_location(self) -> str:
        """The path or gs:// URL of the checkpoints' folder, with the default filled in."""
        default = vertex_folder("checkpoint_dir") or os.path.join(self.model_location, CHECKPOINTS_IN_MODEL)
        return default if self.checkpoint_dir is None else self.checkpoint_dir

    @cached_property
    def checkpoint_folder(self) -> Path:
        """The local path through which the checkpoints' folder is read and written."""
        return local_path(self.checkpoint_location)

    @property
    def continues_in_place(self) -> bool:
        """Whether --init_from and --model_dir are one folder, so that the run replaces its initial model."""
        return (
            self.init_from is not None and local_path(self.init_from).resolve() == self.model_folder.resolve()
        )

    def chosen_optimizer(self) -> Optimizer:
        """Builds the optimizer's description, and refuses a setting that the optimizer doesn't have."""
        given = {
            name: getattr(self, name) for name in _OPTIMIZERS_BY_SETTING if getattr(self, name) is not None
        }
        for name in given:
            kinds = _OPTIMIZERS_BY_SETTING[name]
            if self.optimizer not in kinds:
                raise SettingsError(
                    f"--{name} applies to --optimizer {' and '.join(kinds)} only. Leave it out."
                )
        given |= {name: getattr(self, name) for name in ("embedding_l2", "weight_decay", "ema_decay")}
        return Optimizer(self.optimizer, self.update_type, **given)


def is_model_name(name: str) -> bool:
    """Whether a name is safe as the prefix of a model's file names."""
    return bool(re.fullmatch(r"\w[\w.-]{0,99}", name)) and name.lower() not in ("manifest", "metrics")
