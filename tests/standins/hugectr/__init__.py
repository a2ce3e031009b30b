"""A stand-in for NVIDIA's `hugectr` module, written from HugeCTR's C++ source. It needs numpy and pyarrow.

It checks each call against a release's bindings, trains in float32 on simulated GPUs, reads and writes
HugeCTR's files, and fails where HugeCTR fails. It has never been compared with a running HugeCTR. Comments
name the source files that it follows, under HugeCTR/ at v23.08.00.

Where HugeCTR aborts the process, so does the stand-in. It also aborts where HugeCTR would hang or overrun a
buffer. What it does not simulate raises NotImplementedError: epochs, mixed precision, callbacks, readers
other than Parquet, and the layers that `_layers.py` lacks. Under mpirun each process simulates every GPU, and
waits for the others in each call that HugeCTR makes together.

Environment variables:

STANDIN_HUGECTR_RELEASE
    v23.08.00 (the default) or v25.03.00, which has no `hugectr.inference`.
STANDIN_GPUS, STANDIN_CAPABILITY
    The machine's GPUs, as for the stand-in driver in libcuda.c.
STANDIN_HUGECTR_FAULTS
    Faults to plant, separated by commas, each as CALL:OCCURRENCES:EFFECT.
    CALL is the name of a function, class or method, or `free` for the destruction of a Model.
    OCCURRENCES is `2` for the second call and all later ones, or `2-3` for those two alone.
    EFFECT is one of:
      raise       raise RuntimeError instead of making the call
      abort       abort the process instead of making the call
      skip        log an error and return None instead of making the call
      short       make the call, then cut 8 bytes off each file that it wrote
      short=GLOB  the same, but only for files whose path ends like GLOB, such as `short=*/emb_vector`
    An example is `save_params_to_files:2:short=*_dense_0.model,predict:1:abort`. Python ignores exceptions
    from destructors, so `free` is of use only with `abort`, in a subprocess.
"""

import sys

from . import _bindings, _inference, _model

__version__ = _bindings.API["__version__"]

_bindings.export(
    sys.modules[__name__],
    {
        "Model": _model.Model,
        "CreateSolver": _model.create_solver,
        "DataReaderSparseParam": _model.sparse_input,
        "CreateInferenceSession": _inference.InferenceSession,
    },
)
