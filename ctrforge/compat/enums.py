"""The enums of HugeCTR 23.08 and 25.03. They include members that `ctrforge run` does not support."""

from enum import Enum


def _enum(name: str, members: str) -> type[Enum]:
    return Enum(name, members, start=0)  # type: ignore[return-value]


ENUMS = {
    name: _enum(name, members)
    for name, members in {
        "Check_t": "Sum Non",
        "DataReaderSparse_t": "Distributed Localized",
        "DataReaderType_t": "Norm Raw Parquet RawAsync",
        "FileSystemType_t": "Local HDFS S3 GCS Other",
        "Embedding_t": """DistributedSlotSparseEmbeddingHash LocalizedSlotSparseEmbeddingHash
            LocalizedSlotSparseEmbeddingOneHot HybridSparseEmbedding""",
        "Initializer_t": "Default Uniform XavierNorm XavierUniform Zero",
        "GroupLayer_t": "GroupFusedInnerProduct",
        "Layer_t": """BatchNorm LayerNorm BinaryCrossEntropyLoss Reshape Select Concat CrossEntropyLoss
            Dropout ElementwiseMultiply ELU InnerProduct FusedInnerProduct MLP Interaction
            MultiCrossEntropyLoss ReLU ReLUHalf Sigmoid Slice WeightMultiply FmOrder2 Add ReduceSum Softmax
            Gather PReLU_Dice GRU MatrixMultiply MultiHeadAttention Scale FusedReshapeConcat
            FusedReshapeConcatGeneral Sub ReduceMean MultiCross Cast SequenceMask""",
        "Alignment_t": "Auto Non",
        "LrPolicy_t": "fixed",
        "Optimizer_t": "Ftrl Adam RMSProp AdaGrad MomentumSGD Nesterov SGD",
        "Update_t": "Local Global LazyGlobal",
        "Activation_t": "Relu Non",
        "FcPosition_t": "Non Head Body Tail Isolated",
        "Regularizer_t": "L1 L2",
        "MetricsType": "AUC AverageLoss HitRate NDCG SMAPE",
        "DeviceLayout": "LocalFirst NodeFirst",
        "AllReduceAlgo": "OneShot NCCL",
        "HybridEmbeddingType": "Distributed",
        "CommunicationType": "IB_NVLink_Hier IB_NVLink NVLink_SingleNode",
        "Distribution_t": "Uniform PowerLaw",
        "PowerLaw_t": "Long Medium Short Specific",
        "Tensor_t": "Train Evaluate",
        "CommunicationStrategy": "Uniform Hierarchical",
        "CompressionStrategy": "Reduction Unique",
    }.items()
}


def member(path: str) -> Enum:
    """Looks up an enum member by a dotted name, such as `Optimizer_t.Adam`."""
    enum, name = path.split(".")
    return ENUMS[enum][name]
