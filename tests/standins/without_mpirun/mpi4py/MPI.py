"""An MPI world of one process."""

from types import SimpleNamespace

COMM_WORLD = SimpleNamespace(rank=0, size=1, Get_rank=lambda: 0, Get_size=lambda: 1, Barrier=lambda: None)
