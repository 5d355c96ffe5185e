// Preloaded into weft, this counts the reductions that a process starts, and prints their number
// when it ends MPI. A word stands for each argument, so that it needs no MPI header.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static _Atomic int reductions;

int MPI_Iallreduce(long from, long to, int count, long type, long op, long group, long request) {
  ++reductions;
  return REAL(MPI_Iallreduce)(from, to, count, type, op, group, request);
}

int MPI_Ireduce(long from, long to, int count, long type, long op, int root, long group,
                long request) {
  ++reductions;
  return REAL(MPI_Ireduce)(from, to, count, type, op, root, group, request);
}

int MPI_Finalize(void) {
  fprintf(stderr, "reductions: %d\n", reductions);
  return REAL(MPI_Finalize)();
}
