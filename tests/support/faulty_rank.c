// Preloaded into weft, this gives rank FAULTY_RANK faulty hardware. A fault strikes between a
// step's backward pass and its update, when the ranks sum their losses. FAULT_STEPS lists the
// numbers of those sums, counted from when the file FAULT_AFTER exists.
//
//   FAULT=flip      Flips the lowest bit of the second of the four floats FAULT_BYTES, wherever
//                   they lie together in memory.
//   FAULT=rounding  From then on, the processor rounds upwards.
//   FAULT=nan       Spoils the sums that the rank contributes to that one step.
#include <fenv.h>
#include <math.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void flip_bit(void) {
  // The pattern is kept inverted, so that the search does not find it.
  uint32_t inverted[4];
  for (int i = 0; i < 4; ++i) {
    char digits[9] = {0};
    memcpy(digits, getenv("FAULT_BYTES") + 8 * i, 8);
    inverted[i] = ~(uint32_t)strtoul(digits, NULL, 16);
  }
  FILE* maps = fopen("/proc/self/maps", "r");
  char line[1024];
  while (fgets(line, sizeof line, maps) != NULL) {
    uintptr_t first = 0;
    uintptr_t end = 0;
    char access[5];
    unsigned long inode = 0;
    sscanf(line, "%lx-%lx %4s %*x %*s %lu", &first, &end, access, &inode);
    if (strcmp(access, "rw-p") != 0 || inode != 0 || end - first > (64 << 20)) continue;
    for (uint32_t* at = (uint32_t*)first; at + 4 <= (uint32_t*)end; ++at) {
      if (~at[0] != inverted[0] || ~at[1] != inverted[1] || ~at[2] != inverted[2] ||
          ~at[3] != inverted[3]) {
        continue;
      }
      at[1] ^= 1;
      fputs("flipped a bit\n", stderr);
    }
  }
  fclose(maps);
}

static int is_listed(const char* list, int number) {
  for (char* rest = (char*)list; *rest != 0;) {
    if (strtol(rest, &rest, 10) == number) return 1;
  }
  return 0;
}

int MPI_Ireduce(const void* in, void* out, int n, MPI_Datatype type, MPI_Op op, int root,
                MPI_Comm comm, MPI_Request* request) {
  static int steps = 0;
  int rank = 0;
  PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (type == MPI_DOUBLE && rank == atoi(getenv("FAULTY_RANK")) &&
      access(getenv("FAULT_AFTER"), F_OK) == 0 && is_listed(getenv("FAULT_STEPS"), ++steps)) {
    const char* fault = getenv("FAULT");
    if (strcmp(fault, "flip") == 0) flip_bit();
    if (strcmp(fault, "rounding") == 0) fesetround(FE_UPWARD);
    if (strcmp(fault, "nan") == 0) *(double*)(in == MPI_IN_PLACE ? out : in) = NAN;
  }
  return PMPI_Ireduce(in, out, n, type, op, root, comm, request);
}
