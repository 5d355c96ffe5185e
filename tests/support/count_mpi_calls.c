// Preloaded into weft, this prints the name of each collective call that rank 0 makes.
#include <mpi.h>
#include <stdio.h>

#define COUNT(name, parameters, arguments)                  \
  int name parameters {                                     \
    int rank = 0;                                           \
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);                  \
    if (rank == 0) fputs("called " #name "\n", stderr);     \
    return P##name arguments;                               \
  }

COUNT(MPI_Iallreduce,
      (const void* in, void* out, int n, MPI_Datatype t, MPI_Op op, MPI_Comm c, MPI_Request* r),
      (in, out, n, t, op, c, r))
COUNT(MPI_Ireduce,
      (const void* in, void* out, int n, MPI_Datatype t, MPI_Op op, int root, MPI_Comm c,
       MPI_Request* r),
      (in, out, n, t, op, root, c, r))
COUNT(MPI_Ibcast, (void* data, int n, MPI_Datatype t, int root, MPI_Comm c, MPI_Request* r),
      (data, n, t, root, c, r))
COUNT(MPI_Iallgather,
      (const void* in, int n, MPI_Datatype t, void* out, int m, MPI_Datatype u, MPI_Comm c,
       MPI_Request* r),
      (in, n, t, out, m, u, c, r))
COUNT(MPI_Ibarrier, (MPI_Comm c, MPI_Request* r), (c, r))
