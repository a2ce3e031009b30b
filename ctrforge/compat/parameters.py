"""HugeCTR 23.08's parameter objects, with their arguments in order and their defaults."""

from ctrforge.compat.arguments import REQUIRED, Arguments
from ctrforge.compat.enums import member


# fmt: off
class CreateSolver(Arguments):
    """The settings of a training run: learning rate schedule, batch sizes, GPUs and metrics."""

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
    """An optimizer's type and hyperparameters."""

    signatures = (
        {
            "optimizer_type": member("Optimizer_t.Adam"), "update_type": member("Update_t.Global"),
            "beta": 0.0, "lambda1": 0.0, "lambda2": 0.0, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-07,
            "initial_accu_value": 0.0, "momentum_factor": 0.0, "atomic_update": True,
        },
    )


class DataReaderParams(Arguments):
    """The locations and format of the training and evaluation data.

    `check_type` is optional here, because one of NVIDIA's own samples leaves it out.
    """

    signatures = (
        {
            "data_reader_type": REQUIRED, "source": REQUIRED, "keyset": "", "eval_source": REQUIRED,
            "check_type": member("Check_t.Non"), "cache_eval_data": 0, "num_samples": 0,
            "eval_num_samples": 0, "float_label_dense": False, "read_file_sequentially": False,
            "num_workers": 12, "slot_size_array": [], "data_source_params": None, "async_param": None,
        },
    )


class AsyncParam(Arguments):
    """The settings of the RawAsync reader. Those for threads and alignment have no effect."""

    signatures = (
        {
            "num_threads": REQUIRED, "num_batches_per_thread": REQUIRED, "max_num_requests_per_thread": 0,
            "io_depth": 0, "io_alignment": 0, "shuffle": REQUIRED, "aligned_type": member("Alignment_t.Non"),
            "multi_hot_reader": True, "is_dense_float": True,
        },
    )
    tolerated = ("io_block_size",)


class DataReaderSparseParam(Arguments):
    """One sparse input: its name, its number of slots, and the most keys in a slot."""

    signatures = (
        {
            "top_name": REQUIRED, "nnz_per_slot": REQUIRED, "is_fixed_length": REQUIRED, "slot_num": REQUIRED,
        },
    )


class Input(Arguments):
    """The data layer: the names and widths of the labels, the dense features and the sparse inputs."""

    signatures = (
        {
            "label_dim": REQUIRED, "label_name": REQUIRED, "dense_dim": REQUIRED, "dense_name": REQUIRED,
            "data_reader_sparse_param_array": REQUIRED,
        },
        {
            "label_dims": REQUIRED, "label_names": REQUIRED, "dense_dim": REQUIRED, "dense_name": REQUIRED,
            "data_reader_sparse_param_array": REQUIRED,
        },
        {
            "label_dims": REQUIRED, "label_names": REQUIRED, "label_weights": REQUIRED, "dense_dim": REQUIRED,
            "dense_name": REQUIRED, "data_reader_sparse_param_array": REQUIRED,
        },
    )


class SparseEmbedding(Arguments):
    """An embedding table, and the lookup of one sparse input in it."""

    signatures = (
        {
            "embedding_type": REQUIRED, "workspace_size_per_gpu_in_mb": 0, "embedding_vec_size": REQUIRED,
            "combiner": REQUIRED, "sparse_embedding_name": REQUIRED, "bottom_name": REQUIRED,
            "slot_size_array": [], "optimizer": None, "hybrid_embedding_param": None,
        },
    )


class HybridEmbeddingParam(Arguments):
    """How the Hybrid embedding spreads its rows over GPUs, which has no effect on the embedded engine."""

    signatures = (
        {
            "max_num_frequent_categories": REQUIRED, "max_num_infrequent_samples": REQUIRED,
            "p_dup_max": REQUIRED, "max_all_reduce_bandwidth": REQUIRED, "max_all_to_all_bandwidth": REQUIRED,
            "efficiency_bandwidth_ratio": REQUIRED, "communication_type": REQUIRED,
            "hybrid_embedding_type": REQUIRED,
        },
    )
    tolerated = ("use_train_precompute_indices", "use_eval_precompute_indices")


class EmbeddingTableConfig(Arguments):
    """A table of an embedding collection. A `max_vocabulary_size` of -1 makes a table that grows."""

    signatures = (
        {
            "name": REQUIRED, "max_vocabulary_size": REQUIRED, "ev_size": REQUIRED,
            "opt_params_or_empty": None, "init_param_or_empty": None,
        },
    )


class DenseLayer(Arguments):
    """One layer of the dense network. `layer_type` decides which other arguments apply."""

    signatures = (
        {
            "layer_type": REQUIRED, "bottom_names": REQUIRED, "top_names": REQUIRED,
            "factor": 1.0, "eps": 1e-05,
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


class GroupDenseLayer(Arguments):
    """A chain of fully connected layers, of which all but the last must end in a ReLU."""

    signatures = (
        {
            "group_layer_type": REQUIRED, "bottom_name_list": REQUIRED, "top_name_list": REQUIRED,
            "num_outputs": REQUIRED, "last_act_type": member("Activation_t.Relu"),
        },
    )


class DenseLayerComputeConfig(Arguments):
    """Speed options of HugeCTR's MLP layer, which have no effect on the embedded engine."""

    signatures = (
        {
            "async_wgrad": False, "fuse_wb": False,
        },
    )


class DataSourceParams(Arguments):
    """The file system that holds the data. Only the local one is supported."""

    signatures = (
        {
            "source": REQUIRED, "server": REQUIRED, "port": REQUIRED,
        },
    )
    tolerated = (
        "use_hdfs", "namenode",
    )


class DataGeneratorParams(Arguments):
    """The format, shape and size of the random data that `DataGenerator` writes."""

    signatures = (
        {
            "format": REQUIRED, "label_dim": REQUIRED, "dense_dim": REQUIRED, "num_slot": REQUIRED,
            "i64_input_key": REQUIRED, "source": REQUIRED, "eval_source": REQUIRED,
            "slot_size_array": REQUIRED, "nnz_array": [], "check_type": member("Check_t.Sum"),
            "dist_type": member("Distribution_t.PowerLaw"), "power_law_type": member("PowerLaw_t.Specific"),
            "alpha": 1.2, "num_files": 128, "eval_num_files": 32, "num_samples_per_file": 40960,
            "num_samples": 5242880, "eval_num_samples": 1310720, "float_label_dense": False, "num_threads": 1,
        },
    )


class VolatileDatabaseParams(Arguments):
    """The host memory of HugeCTR's parameter server, which has no effect on the embedded engine."""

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
    """The weight files and the batch size of a model that is loaded for inference."""

    signatures = (
        {
            "model_name": REQUIRED, "max_batchsize": REQUIRED, "hit_rate_threshold": REQUIRED,
            "dense_model_file": REQUIRED, "sparse_model_files": REQUIRED, "device_id": 0,
            "use_gpu_embedding_cache": REQUIRED, "cache_size_percentage": REQUIRED, "i64_input_key": REQUIRED,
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
