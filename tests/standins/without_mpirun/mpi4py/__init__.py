"""A stand-in for mpi4py in a process that no mpirun started. The real one would open sockets."""
