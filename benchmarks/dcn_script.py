"""A Deep & Cross Network at the sizes of HugeCTR's sample, on the API that `ctrforge run` gives a script."""

from collections.abc import Sequence

from ctrforge.compat import api as hugectr


def dcn_model(file_list: str, sizes: Sequence[int], batch: int) -> hugectr.Model:
    solver = hugectr.CreateSolver(batchsize=batch, batchsize_eval=batch, i64_input_key=True, seed=1)
    reader = hugectr.DataReaderParams(
        data_reader_type=hugectr.DataReaderType_t.Parquet,
        source=[file_list],
        eval_source=file_list,
        check_type=hugectr.Check_t.Non,
        slot_size_array=list(sizes),
    )
    model = hugectr.Model(solver, reader, hugectr.CreateOptimizer(update_type=hugectr.Update_t.Global))
    model.add(
        hugectr.Input(1, "label", 13, "dense", [hugectr.DataReaderSparseParam("keys", 1, True, len(sizes))])
    )
    model.add(
        hugectr.SparseEmbedding(
            hugectr.Embedding_t.DistributedSlotSparseEmbeddingHash,
            workspace_size_per_gpu_in_mb=300,
            embedding_vec_size=16,
            combiner="sum",
            sparse_embedding_name="vectors",
            bottom_name="keys",
        )
    )

    def add(kind: str, *bottoms: str, **arguments: object) -> str:
        top = f"{kind} of {bottoms[0]}"
        model.add(hugectr.DenseLayer(getattr(hugectr.Layer_t, kind), list(bottoms), [top], **arguments))
        return top

    deep = features = add("Concat", add("Reshape", "vectors", leading_dim=16 * len(sizes)), "dense")
    crossed = add("MultiCross", features, num_layers=6)
    for _ in range(2):
        deep = add("Dropout", add("ReLU", add("InnerProduct", deep, num_output=1024)), dropout_rate=0.5)
    add("BinaryCrossEntropyLoss", add("InnerProduct", add("Concat", deep, crossed), num_output=1), "label")
    model.compile()
    return model
