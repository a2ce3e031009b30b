"""The Model (src/pybind/model.cpp)."""

import contextlib
import itertools
import json
import math
import random
from types import SimpleNamespace

import numpy as np

from . import _faults, _files, _graph, _graph_json, _process
from ._embedding import Embedding
from ._metrics import auc
from ._network import Network
from ._optimizers import LearningRateScheduler, Optimizer
from ._process import RELEASE, abort, log, require, wait_for_all
from ._reader import Reader

# Each optimizer state starts on a multiple of 256 bytes (core23/tensor_params.hpp). Nothing follows the last.
_ALIGNMENT_FLOATS = 64


def create_solver(**arguments):
    solver = SimpleNamespace(**arguments)
    require(
        not (solver.use_mixed_precision and solver.enable_tf32_compute),
        "use_mixed_precision and enable_tf32_compute cannot be true at the same time",
    )
    return solver


def sparse_input(top_name, nnz_per_slot, is_fixed_length, slot_num):
    if slot_num <= 0:
        abort("Illegal value for slot_num!")
    counts = nnz_per_slot if isinstance(nnz_per_slot, list) else [nnz_per_slot] * slot_num
    require(len(counts) == slot_num, "slot num != nnz_per_slot.size().")
    return SimpleNamespace(
        top_name=top_name, nnz_per_slot=counts, is_fixed_length=is_fixed_length, slot_num=slot_num
    )


class Model:
    def __init__(self, solver, reader_params, opt_params, etc_params=None):
        self._is_built = False
        simulated_metrics = set(solver.metrics_spec) <= {"AUC", "AverageLoss"}
        if etc_params or solver.use_mixed_precision or solver.training_callbacks or not simulated_metrics:
            raise NotImplementedError(
                "the stand-in has no training cache, fp16, callbacks or further metrics"
            )
        if not solver.repeat_dataset:
            raise NotImplementedError("the stand-in does not simulate epochs")
        log(f"HugeCTR Version: {RELEASE} (a stand-in)")
        require(
            len(solver.vvgpu) == _process.process_count(),
            "Error: the MPI total rank doesn't match the node count",
        )
        _process.check_devices(solver.vvgpu[_process.rank()])
        wait_for_all()
        self._solver, self._reader_params, self._gpus = solver, reader_params, sum(map(len, solver.vvgpu))
        require(reader_params.source and reader_params.eval_source, "The data source should be specified")
        require(solver.batchsize % self._gpus == 0, "0 != batch_size%total_gpu_count")
        self._seed = solver.seed or random.getrandbits(32)
        self._optimizer, self._scheduler, self._lr = (
            Optimizer(opt_params),
            LearningRateScheduler(solver),
            solver.lr,
        )
        self._names, self._shapes = _graph.Names(), {}
        self._data = self._layers = self._network = None
        self._embeddings, self._added_layers, self._evaluated = [], [], []
        self._frozen_tables = set()
        self._loss, self._is_built = 0.0, True

    def __del__(self):
        if self._is_built:
            _faults.run("free", lambda: None)

    def add(self, **argument):
        ((kind, params),) = argument.items()
        if not hasattr(self, f"_add_{kind}"):
            raise NotImplementedError(f"the stand-in does not simulate {kind}")
        getattr(self, f"_add_{kind}")(params)

    def _add_input(self, params):
        if hasattr(params, "label_weights"):
            raise NotImplementedError("the stand-in does not simulate label weights")
        if hasattr(params, "label_name"):
            labels = {params.label_name: params.label_dim}
        else:
            labels = dict(sorted(zip(params.label_names, params.label_dims, strict=True)))
        label = _graph_json.COMBINED_LABELS if len(labels) > 1 else next(iter(labels))
        solver, reader, sparse = self._solver, self._reader_params, params.data_reader_sparse_param_array
        self._data = SimpleNamespace(
            labels=labels,
            label=label,
            dense_name=params.dense_name,
            dense_dim=params.dense_dim,
            sparse=sparse,
        )
        self._names.connect([], [label, params.dense_name, *(source.top_name for source in sparse)])
        widths = {label: sum(labels.values()), params.dense_name: params.dense_dim}
        widths.update({source.top_name: source.slot_num for source in sparse})
        self._shapes.update({name: [solver.batchsize, width] for name, width in widths.items()})

        def open_reader(source, size):
            require(
                size > 0 and size % self._gpus == 0, "batchsize <= 0 || 0 != batchsize_ % total_gpu_count"
            )
            columns = widths[label], params.dense_dim, sparse
            return Reader(reader, source, size, *columns, solver.i64_input_key, len(solver.vvgpu[0]))

        self._train_reader = open_reader(_graph_json.as_list(reader.source)[0], solver.batchsize)
        self._eval_reader = open_reader(reader.eval_source, solver.batchsize_eval)
        if len(labels) > 1:
            ends = np.cumsum([0, *labels.values()]).tolist()
            self._add_dense_layer(_graph.slice_layer(label, list(labels), list(itertools.pairwise(ends))))

    def _add_sparse_embedding(self, params):
        params = SimpleNamespace(**{**vars(params), "optimizer": params.optimizer or self._optimizer.params})
        self._names.connect([params.bottom_name], [params.sparse_embedding_name])
        require(params.bottom_name in [source.top_name for source in self._data.sparse], "Cannot find bottom")
        self._shapes[params.sparse_embedding_name] = [
            *self._shapes[params.bottom_name],
            params.embedding_vec_size,
        ]
        self._embeddings.append(Embedding(params, self._gpus, [self._seed, len(self._embeddings)]))

    def _add_dense_layer(self, layer):
        for name in layer.top_names:
            require(name not in self._shapes, f"{name}, top tensor name already exists")
        for name in layer.bottom_names:
            require(name in self._shapes, f"{name}, bottom tensor name does not exists")
        shapes = _graph.declared_shapes(layer, [self._shapes[name] for name in layer.bottom_names])
        self._shapes.update(zip(layer.top_names, shapes, strict=True))
        self._added_layers.append(layer)

    def _analyse_graph(self):
        if self._layers is None:
            self._layers = _graph.with_slices(self._added_layers, self._shapes)
            for layer in self._layers:
                self._names.connect(layer.bottom_names, layer.top_names)

    def compile(self):
        self._analyse_graph()
        require(
            self._data and len(self._embeddings + self._layers) >= 2,
            "The model should include input and at least two layers",
        )
        names = [
            self._data.label,
            self._data.dense_name,
            *(e.params.sparse_embedding_name for e in self._embeddings),
        ]
        rows = self._solver.batchsize // self._gpus
        zeros = {name: np.zeros([rows, *self._shapes[name][1:]], np.float32) for name in names}
        network = Network(self._layers, zeros, self._seed)
        network.check_losses()
        require(network.weights.size, "This empty TensorContainer cannot be flattened")
        require(
            {loss.bottom_names[1] for loss in network.losses} <= set(self._data.labels),
            "Label weight names and losses do not match.",
        )
        require(
            len(network.losses) == 1 or set(self._solver.metrics_spec) <= {"AUC"},
            "Metrics besides AUC are not supported for multi-task models.",
        )
        self._network, self._states = network, self._optimizer.new_states(network.weights.shape)
        wait_for_all()

    def _start_collective_call(self):
        require(self._network, "Cannot do this before calling Model.compile()")
        wait_for_all()

    def summary(self):
        self._analyse_graph()
        for layer in self._layers:
            log(f"{layer.layer_type:40}{','.join(layer.bottom_names):30}{','.join(layer.top_names)}")

    def get_learning_rate_scheduler(self):
        return self._scheduler

    def set_learning_rate(self, lr):
        self._lr = lr

    def freeze_embedding(self, embedding_name=None):
        """A frozen table is still updated, with a learning rate of 0 (include/pybind/model.hpp)."""
        names = {embedding.params.sparse_embedding_name for embedding in self._embeddings}
        require(embedding_name in (None, *names), f"No such embedding name: {embedding_name}")
        self._frozen_tables |= {embedding_name} if embedding_name else names

    def start_data_reading(self):
        """The readers of a repeated dataset start by themselves."""

    def _inputs(self, batch, training):
        """The network's inputs on each GPU."""
        for embedding in self._embeddings:
            embedding.check_overflow()
        whole = {self._data.label: batch.labels, self._data.dense_name: batch.dense}
        for embedding in self._embeddings:
            params = embedding.params
            whole[params.sparse_embedding_name] = embedding.forward(
                batch.sparse[params.bottom_name], training
            )
        shares = {name: np.split(values, self._gpus) for name, values in whole.items()}
        return [{name: parts[gpu] for name, parts in shares.items()} for gpu in range(self._gpus)]

    def train(self):
        self._start_collective_call()
        network, lr = self._network, float(np.float32(self._lr))
        if self._solver.use_cuda_graph and network.first_loss.use_regularizer:
            # The regularizer has cuBLAS return a sum to the host, inside an OpenMP region.
            abort(
                "operation not permitted when stream is capturing: a regularizer needs use_cuda_graph=False"
            )
        losses, gradient, by_embedding = [], 0, [[] for _ in self._embeddings]
        for gpu, inputs in enumerate(self._inputs(self._train_reader.read(), training=True)):
            loss, own, tensors = network.train(gpu, self._gpus, inputs)
            losses.append(loss)
            gradient = gradient + own
            for parts, embedding in zip(by_embedding, self._embeddings, strict=True):
                parts.append(tensors[embedding.params.sparse_embedding_name])
        self._loss, network.gradient = float(np.mean(losses)), gradient
        self._optimizer.step += 1
        self._optimizer.update(network.weights, self._states, gradient, lr)
        for parts, embedding in zip(by_embedding, self._embeddings, strict=True):
            is_frozen = embedding.params.sparse_embedding_name in self._frozen_tables
            embedding.update(np.concatenate(parts), 0.0 if is_frozen else lr)
        return True

    def get_current_loss(self):
        """Only the first process gets the loss."""
        wait_for_all()
        return 0.0 if _process.rank() else self._loss

    def eval(self):
        self._start_collective_call()
        if len(self._evaluated) == self._solver.max_eval_batches * self._gpus:
            abort("more than max_eval_batches batches overrun the AUC's buffers")
        inputs = self._inputs(self._eval_reader.read(), training=False)
        self._evaluated += [self._network.evaluate(gpu, share) for gpu, share in enumerate(inputs)]
        return True

    def get_eval_metrics(self):
        wait_for_all()
        (losses, scores, labels), self._evaluated = zip(*self._evaluated, strict=True), []
        values = {
            "AUC": auc(np.vstack(scores), np.vstack(labels)),
            "AverageLoss": 0.0 if _process.rank() else float(np.mean(losses)),
        }
        return [(name, value) for name, value in values.items() if name in self._solver.metrics_spec]

    def fit(self, num_epochs, max_iter, display, eval_interval, snapshot, snapshot_prefix):
        self._start_collective_call()
        require(max_iter > 0, "Require max_iter>0 under non-epoch mode")
        log(f"Use non-epoch mode with number of iterations: {max_iter}")
        for step in range(1, max_iter + 1):
            self._lr = self._scheduler.get_next()
            self.train()
            if display > 0 and step % display == 0:
                require(not math.isnan(loss := self.get_current_loss()), "Loss cannot converge")
                log(f"Iter: {step} Time({display} iters): 0s Loss: {loss:g} lr:{self._lr:g}")
            if eval_interval > 0 and step % eval_interval == 0 and self._reaches_target():
                return
            number = step - 1 if RELEASE == "v23.08.00" else step
            if snapshot > 0 and number and number % snapshot == 0:
                self.save_params_to_files(snapshot_prefix, number)
        log(f"Finish {max_iter} iterations with batchsize: {self._solver.batchsize} in 0.00s.")

    def _reaches_target(self):
        for _ in range(self._solver.max_eval_batches):
            self.eval()
        metrics = dict(self.get_eval_metrics())
        for name, value in metrics.items():
            log(f"Evaluation, {name}: {value:g}")
        return "AUC" in metrics and metrics["AUC"] > self._solver.metrics_spec["AUC"]

    def graph_to_json(self, graph_config_file):
        self._analyse_graph()
        layers = [layer for layer in self._layers if layer.bottom_names != [_graph_json.COMBINED_LABELS]]
        content = {
            "layers": [
                _graph_json.write_input(self._data),
                *map(_graph_json.write_embedding, self._embeddings),
                *map(_graph_json.write_layer, layers),
            ],
            **({"model_name": self._solver.model_name} if self._solver.model_name else {}),
        }
        with contextlib.suppress(OSError), open(graph_config_file, "w", encoding="utf-8") as file:
            json.dump(content, file, indent=2, sort_keys=True, ensure_ascii=False)
            _files.written.add(graph_config_file)
        log(f"Save the model graph to {graph_config_file} successfully")

    def _state_starts(self):
        """Where each state starts in the dense optimizer's dump, in floats."""
        stride = math.ceil(self._network.weights.size / _ALIGNMENT_FLOATS) * _ALIGNMENT_FLOATS
        return [number * stride for number in range(len(self._states))]

    def save_params_to_files(self, prefix, iter):
        self._start_collective_call()
        if _process.rank():
            return
        with _files.errors_only_logged():
            for number, embedding in enumerate(self._embeddings):
                embedding.save(f"{prefix}{number}_sparse_{iter}.model")
            for number, embedding in enumerate(self._embeddings):
                embedding.save_states(f"{prefix}{number}_opt_sparse_{iter}.model")
        with _files.errors_only_logged():
            _files.write(f"{prefix}_dense_{iter}.model", {0: self._network.weights})
            states = {
                4 * start: state for start, state in zip(self._state_starts(), self._states, strict=True)
            }
            _files.write(f"{prefix}_opt_dense_{iter}.model", states)
            self._network.save_statistics(f"{prefix}_dense_{iter}.model.ntp.json")

    def load_dense_weights(self, dense_model_file):
        require(self._network, "Cannot load the dense weights before calling Model.compile()")
        self._network.weights[:] = _files.read_whole(dense_model_file, self._network.weights.size)

    def load_dense_optimizer_states(self, dense_opt_states_file):
        require(self._network, "Cannot load the dense optimizer states before calling Model.compile()")
        with _files.errors_only_logged():
            require(starts := self._state_starts(), "This empty TensorContainer cannot be flattened")
            count = self._network.weights.size
            values = _files.read_whole(dense_opt_states_file, starts[-1] + count)
            self._states[:] = [values[start : start + count] for start in starts]

    def _load_embeddings(self, load, paths):
        self._start_collective_call()
        require(len(paths) == len(self._embeddings), "The number of files should be that of the embeddings")
        with _files.errors_only_logged():
            for embedding, path in zip(self._embeddings, paths, strict=True):
                load(embedding, path)

    def load_sparse_weights(self, sparse_embedding_files=None, sparse_embedding_files_map=None):
        """Takes a path for each embedding, or a dict of some embeddings' paths by name."""
        if sparse_embedding_files_map is None:
            return self._load_embeddings(Embedding.load, sparse_embedding_files)
        self._start_collective_call()
        by_name = {embedding.params.sparse_embedding_name: embedding for embedding in self._embeddings}
        for name, path in sorted(sparse_embedding_files_map.items()):
            require(name in by_name, f"No such embedding name: {name}")
            with _files.errors_only_logged():
                by_name[name].load(path)

    def load_sparse_optimizer_states(self, sparse_opt_states_files):
        self._load_embeddings(Embedding.load_states, sparse_opt_states_files)
