"""HugeCTR 23.08's parameter objects, with their arguments in order and their defaults."""

from ctrforge.compat.arguments import NEEDED, Arguments
from ctrforge.compat.enums import member


# fmt: off
class CreateSolver(Arguments):
    signatures = (
        {
            "model_name": "", "seed": 0, "lr_policy": member("LrPolicy_t.fixed"), "lr": 0.001,
            "warmup_steps": 1, "decay_start": 0, "decay_steps": 1, "decay_power": 2.0, "end_lr": 0.0,
            "max_eval_batches": 100, "batchsize_eval": 2048, "batchsize": 2048, "vvgpu": [[0]],
            "repeat_dataset": True, "use_mixed_precision": False, "enable_tf32_compute": False, "scaler": 1.0,
            "metrics_spec": {member("MetricsType.AUC"): 1.0}, "i64_input_key": False,
            "use_algorithm_search": True, "use_cuda_graph": True, "gen_loss_summary": True,
            "train_intra_iteration_overlap": False, "train_inter_iteration_overlap": False,
            "eval_intra_iteration_overlap": False, "eval_inter_iteration_overlap": False,
            "device_layout": member("DeviceLayout.LocalFirst"), "use_embedding_collection": False,
            "all_reduce_algo": member("AllReduceAlgo.NCCL"), "grouped_all_reduce": False,
            "num_iterations_statistics": 20, "perf_logging": False, "drop_incomplete_batch": True,
            "kafka_brockers": "", "training_callbacks": [],
        },
    )
    tolerated = (
        "async_mlp_wgrad", "overlap_lr", "overlap_init_wgrad", "overlap_ar_a2a", "use_holistic_cuda_graph",
        "use_overlapped_pipeline", "is_dlrm", "data_source_params",
    )


class CreateOptimizer(Arguments):
    signatures = (
        {
            "optimizer_type": member("Optimizer_t.Adam"), "update_type": member("Update_t.Global"),
            "beta": 0.0, "lambda1": 0.0, "lambda2": 0.0, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-07,
            "initial_accu_value": 0.0, "momentum_factor": 0.0, "atomic_update": True,
        },
    )


class DataReaderParams(Arguments):
    """`check_type` is optional here, because one of NVIDIA's own samples leaves it out."""

    signatures = (
        {
            "data_reader_type": NEEDED, "source": NEEDED, "keyset": "", "eval_source": NEEDED,
            "check_type": member("Check_t.Non"), "cache_eval_data": 0, "num_samples": 0,
            "eval_num_samples": 0, "float_label_dense": False, "read_file_sequentially": False,
            "num_workers": 12, "slot_size_array": [], "data_source_params": None, "async_param": None,
        },
    )


class DataReaderSparseParam(Arguments):
    signatures = (
        {
            "top_name": NEEDED, "nnz_per_slot": NEEDED, "is_fixed_length": NEEDED, "slot_num": NEEDED,
        },
    )


class Input(Arguments):
    signatures = (
        {
            "label_dim": NEEDED, "label_name": NEEDED, "dense_dim": NEEDED, "dense_name": NEEDED,
            "data_reader_sparse_param_array": NEEDED,
        },
        {
            "label_dims": NEEDED, "label_names": NEEDED, "dense_dim": NEEDED, "dense_name": NEEDED,
            "data_reader_sparse_param_array": NEEDED,
        },
        {
            "label_dims": NEEDED, "label_names": NEEDED, "label_weights": NEEDED, "dense_dim": NEEDED,
            "dense_name": NEEDED, "data_reader_sparse_param_array": NEEDED,
        },
    )


class SparseEmbedding(Arguments):
    signatures = (
        {
            "embedding_type": NEEDED, "workspace_size_per_gpu_in_mb": 0, "embedding_vec_size": NEEDED,
            "combiner": NEEDED, "sparse_embedding_name": NEEDED, "bottom_name": NEEDED, "slot_size_array": [],
            "optimizer": None, "hybrid_embedding_param": None,
        },
    )


class DenseLayer(Arguments):
    signatures = (
        {
            "layer_type": NEEDED, "bottom_names": NEEDED, "top_names": NEEDED, "factor": 1.0, "eps": 1e-05,
            "gamma_init_type": member("Initializer_t.Default"),
            "beta_init_type": member("Initializer_t.Default"), "dropout_rate": 0.5, "elu_alpha": 1.0,
            "num_output": 1, "weight_init_type": member("Initializer_t.Default"),
            "bias_init_type": member("Initializer_t.Default"), "num_layers": 0, "leading_dim": 0,
            "time_step": 0, "batchsize": 1, "SeqLength": 1, "vector_size": 1, "selected": False,
            "selected_slots": [], "ranges": [], "indices": [], "weight_dims": [], "projection_dim": 0,
            "out_dim": 0, "axis": 1, "max_sequence_len_from": 1, "max_sequence_len_to": 1,
            "num_attention_heads": 1, "transpose_b": False, "target_weight_vec": [], "use_regularizer": False,
            "regularizer_type": member("Regularizer_t.L1"), "lambda": 0.0,
            "pos_type": member("FcPosition_t.Non"), "act_type": member("Activation_t.Relu"),
            "num_outputs": [], "use_bias": True, "activations": [], "biases": [], "compute_config": None,
            "shape": [], "dim": 0, "index": [],
        },
    )


class DenseLayerComputeConfig(Arguments):
    signatures = (
        {
            "async_wgrad": False, "fuse_wb": False,
        },
    )


class DataSourceParams(Arguments):
    signatures = (
        {
            "source": NEEDED, "server": NEEDED, "port": NEEDED,
        },
    )
    tolerated = (
        "use_hdfs", "namenode",
    )


class VolatileDatabaseParams(Arguments):
    """Sets up the host memory of HugeCTR's parameter server. It has no effect on the embedded engine."""

    tolerated = ("algorithm", "max_get_batch_size", "max_set_batch_size", "refresh_time_after_fetch")
    signatures = (
        {
            "type": None, "address": "127.0.0.1:7000", "user_name": "default", "password": "",
            "num_partitions": 16, "allocation_rate": 256 << 20, "shared_memory_size": 16 << 30,
            "shared_memory_name": "hctr_mp_hash_map_database", "shared_memory_auto_remove": True,
            "num_node_connections": 5, "max_batch_size": 65536, "enable_tls": False,
            "tls_ca_certificate": "cacertbundle.crt", "tls_client_certificate": "client_cert.pem",
            "tls_client_key": "client_key.pem", "tls_server_name_identification": "redis.localhost",
            "overflow_margin": 2**64 - 1, "overflow_policy": None, "overflow_resolution_target": 0.8,
            "initialize_after_startup": True, "initial_cache_rate": 1.0, "cache_missed_embeddings": False,
            "update_filters": ["^hps_.+$"],
        },
    )


class InferenceParams(Arguments):
    signatures = (
        {
            "model_name": NEEDED, "max_batchsize": NEEDED, "hit_rate_threshold": NEEDED,
            "dense_model_file": NEEDED, "sparse_model_files": NEEDED, "device_id": 0,
            "use_gpu_embedding_cache": NEEDED, "cache_size_percentage": NEEDED, "i64_input_key": NEEDED,
            "use_mixed_precision": False, "scaler": 1.0, "use_algorithm_search": True, "use_cuda_graph": True,
            "number_of_worker_buffers_in_pool": 2, "number_of_refresh_buffers_in_pool": 1,
            "thread_pool_size": 16, "cache_refresh_percentage_per_iteration": 0.0, "deployed_devices": [0],
            "default_value_for_each_table": [0.0], "volatile_db": None, "persistent_db": None,
            "update_source": None, "maxnum_des_feature_per_sample": 26, "refresh_delay": 0.0,
            "refresh_interval": 0.0, "maxnum_catfeature_query_per_table_per_sample": [26],
            "embedding_vecsize_per_table": [128], "embedding_table_names": [""], "network_file": "",
            "label_dim": 1, "slot_num": 10, "non_trainable_params_file": "", "use_static_table": False,
            "embedding_cache_type": None, "use_context_stream": True, "fuse_embedding_table": False,
            "use_hctr_cache_implementation": True, "init_ec": True, "enable_pagelock": False,
            "fp8_quant": False,
        },
    )
# fmt: on
