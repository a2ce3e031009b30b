"""InferenceSession and its parameter server (include/pybind/inference_wrapper.hpp, src/hps/)."""

import re
from types import SimpleNamespace

import numpy as np

from . import _files, _graph, _graph_json
from ._embedding import DISTRIBUTED, LOCALIZED, combine, find
from ._metrics import auc
from ._network import Network, read_json
from ._process import abort, check_devices, log, require
from ._reader import Reader


def _check_name(name, argument):
    if not re.fullmatch(r"[a-zA-Z0-9_\-]{1,120}", name):
        abort(f"The provided '{argument}' is invalid!")


def _holds_the_tables(database, width):
    """Whether the volatile database is filled from the model's files. The default one is."""
    if database is None:
        return True
    if database.type == "disabled" or not database.initialize_after_startup:
        return False
    if database.type not in ("hash_map", "parallel_hash_map") or database.overflow_margin < 2**64 - 1:
        raise NotImplementedError("the stand-in simulates only a hash map without a limit")
    if database.allocation_rate < 4 * width or database.num_partitions == 0:
        abort("Check Failed! value_size <= allocation_rate, in at least one partition")
    return True


class _Table:
    def __init__(self, entry, folder, default, params):
        hparam = entry["sparse_embedding_hparam"]
        self.name, self.width, self._combiner = entry["top"], hparam["embedding_vec_size"], hparam["combiner"]
        self._default, self._params = default, params
        require(_files.size_of(f"{folder}/key"), "Error: embeddings key file is empty")
        require(_files.size_of(f"{folder}/emb_vector"), "Error: embeddings vector file is empty")
        require(_files.size_of(f"{folder}/key") % 8 == 0, "Error: embeddings key file size is not correct")
        _check_name(params.model_name, "model_name")
        _check_name(self.name, "embedding_table_name")
        keys = _files.read(f"{folder}/key", np.int64)
        vectors = _files.read_part(f"{folder}/emb_vector", len(keys) * self.width).reshape(-1, self.width)
        # One map holds every GPU's keys, so the last of several equal keys wins.
        self._keys, self._vectors = keys[::-1].copy(), vectors[::-1]
        if not _holds_the_tables(params.volatile_db, self.width):
            self._keys = keys[:0]
        self._order, self._cached = np.argsort(self._keys, kind="stable"), keys[:0]

    def look_up(self, batch):
        rows = find(self._keys, self._order, batch.keys)
        if self._params.use_gpu_embedding_cache and len(batch.keys):
            # At a high enough hit rate, missed keys get the default. The cache here never evicts.
            distinct = np.unique(batch.keys)
            if np.isin(distinct, self._cached).mean() >= self._params.hit_rate_threshold:
                rows[~np.isin(batch.keys, self._cached)] = -1
            self._cached = np.union1d(self._cached, distinct)
        vectors = np.where(rows[:, None] >= 0, self._vectors[rows], np.float32(self._default))
        return combine(batch, vectors, self._combiner)


class InferenceSession:
    def __init__(self, model_config_path, inference_params):
        self._params = params = inference_params
        data, *entries = read_json(model_config_path)["layers"]
        count = next(i for i, entry in enumerate(entries) if entry["type"] not in (LOCALIZED, DISTRIBUTED))
        require(
            count == len(params.sparse_model_files), "The number of embedding tables doesn't match the files"
        )
        defaults = params.default_value_for_each_table
        defaults = defaults if len(defaults) == count else (defaults or [0.0])[:1] * count
        self._tables = [
            _Table(*table, params)
            for table in zip(entries, params.sparse_model_files, defaults, strict=False)
        ]
        check_devices(params.deployed_devices)
        require(params.device_id in params.deployed_devices, "The device id is not in the deployed_devices")
        log("InferenceModel and InferenceSession will be deprecated in a future release.", "WARNING")

        self._dense, self._label_dim = data["dense"], sum(_graph_json.as_list(data["label"]["label_dim"]))
        self._sparse = [SimpleNamespace(top_name=source["top"], **source) for source in data["sparse"]]
        for source in self._sparse:
            if not isinstance(source.nnz_per_slot, list):
                source.nnz_per_slot = [source.nnz_per_slot] * source.slot_num
        names = _graph.Names()  # no Slice is added here, so no tensor may be read twice
        names.connect([], [*_graph_json.as_list(data["label"]["top"]), self._dense["top"]])
        names.connect([], [source.top_name for source in self._sparse])
        for entry in entries:
            names.connect(_graph_json.as_list(entry["bottom"]), _graph_json.as_list(entry["top"]))
        if [entry["bottom"] for entry in entries[:count]] != [source.top_name for source in self._sparse]:
            abort("the session pairs sparse inputs with embeddings by position, and their order differs")

        shapes = {self._dense["top"]: [self._dense["dense_dim"]]}
        shapes.update(
            {t.name: [s.slot_num, t.width] for t, s in zip(self._tables, self._sparse, strict=True)}
        )
        zeros = {name: np.zeros([params.max_batchsize, *shape], np.float32) for name, shape in shapes.items()}
        self._network = Network(list(map(_graph_json.read_layer, entries[count:])), zeros, seed=0)
        self._network.weights[:] = _files.read_part(params.dense_model_file, self._network.weights.size)
        if params.non_trainable_params_file:
            self._network.load_statistics(params.non_trainable_params_file)

    def _score(self, num_batches, source, data_reader_type, slot_size_array, **_):
        """Probabilities and labels. One worker reads from the first row, and wraps round."""
        params = SimpleNamespace(
            data_reader_type=data_reader_type, slot_size_array=slot_size_array, read_file_sequentially=True
        )
        columns = self._label_dim, self._dense["dense_dim"], self._sparse
        reader = Reader(params, source, self._params.max_batchsize, *columns, self._params.i64_input_key)
        scores, labels = [], []
        for _ in range(num_batches):
            batch = reader.read()
            inputs = {self._dense["top"]: batch.dense}
            for table, keys in zip(self._tables, batch.sparse.values(), strict=True):
                inputs[table.name] = table.look_up(keys)
            scores.append(self._network.predict(inputs))
            labels.append(batch.labels)
        return np.vstack(scores), np.vstack(labels)

    def predict(self, **arguments):
        if "source" not in arguments:
            raise NotImplementedError("the stand-in predicts from a file list only")
        scores, _ = self._score(**arguments)
        return scores[:, 0] if self._label_dim == 1 else scores

    def evaluate(self, **arguments):
        return auc(*self._score(**arguments))
