"""Pieces of a small HugeCTR script, written against the API as a user would."""

from ctrforge.compat import api as hugectr

SIZES = [7, 50, 3]
PARQUET = {"data_reader_type": hugectr.DataReaderType_t.Parquet, "check_type": hugectr.Check_t.Non}
LOCALIZED = hugectr.Embedding_t.LocalizedSlotSparseEmbeddingHash
DISTRIBUTED = hugectr.Embedding_t.DistributedSlotSparseEmbeddingHash


def layer(kind, bottoms, top, **arguments):
    return hugectr.DenseLayer(getattr(hugectr.Layer_t, kind), bottoms, [top], **arguments)


def empty_model(source, sizes=SIZES, optimizer=None, **solver):
    defaults = {"seed": 1, "lr": 0.01, "batchsize": 40, "batchsize_eval": 40, "max_eval_batches": 2}
    reader = hugectr.DataReaderParams(**PARQUET, source=[source], eval_source=source, slot_size_array=sizes)
    solver = hugectr.CreateSolver(**{**defaults, "i64_input_key": True, **solver})
    return hugectr.Model(solver, reader, optimizer or hugectr.CreateOptimizer())


def small_model(source, kind=LOCALIZED, table=None, **settings):
    model = empty_model(source, **settings)
    model.add(hugectr.Input(1, "label", 2, "dense", [hugectr.DataReaderSparseParam("keys", 1, True, 3)]))
    names = {"sparse_embedding_name": "vectors", "bottom_name": "keys"}
    model.add(hugectr.SparseEmbedding(kind, embedding_vec_size=4, combiner="sum", **names, **(table or {})))
    model.add(layer("Reshape", ["vectors"], "flat", leading_dim=12))
    model.add(layer("Reshape", ["vectors"], "ends", selected=True, selected_slots=[2, 0]))
    model.add(layer("Concat", ["flat", "ends", "dense"], "joined"))
    model.add(layer("InnerProduct", ["joined"], "logit", num_output=1))
    model.add(layer("BinaryCrossEntropyLoss", ["logit", "label"], "loss"))
    model.compile()
    return model


def save(model, folder):
    model.save_params_to_files(prefix=str(folder / "m"))
    model.graph_to_json(graph_config_file=str(folder / "m.json"))
    return folder


def session(folder, batch_size=40, tables=1, kind=hugectr.inference.CreateInferenceSession, **more):
    exact = {"hit_rate_threshold": 1.0, "use_gpu_embedding_cache": False, "cache_size_percentage": 1.0}
    parameters = hugectr.inference.InferenceParams(
        model_name="m",
        max_batchsize=batch_size,
        dense_model_file=str(folder / "m_dense_0.model"),
        sparse_model_files=[str(folder / f"m{n}_sparse_0.model") for n in range(tables)],
        **{**exact, "i64_input_key": True, **more},
    )
    return kind(str(folder / "m.json"), parameters)
