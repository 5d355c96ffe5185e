// For LD_PRELOAD: takes 3.3 GB of the GPU when a process first sends to a peer, as NCCL does to
// connect an all-to-all among 8 GPUs. Ranks that share a GPU talk over sockets, which take none.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int ncclSend(const void* data, size_t count, int type, int peer, void* communicator, void* stream) {
  static void* taken;
  if (taken == NULL) {
    int (*allocate)(void**, size_t) = dlsym(RTLD_DEFAULT, "cudaMalloc");
    if (allocate(&taken, 3300000000) != 0) {
      fputs("greedy_nccl: out of memory\n", stderr);
      return 1;  // ncclUnhandledCudaError
    }
    fputs("greedy_nccl: took 3.3 GB\n", stderr);
  }
  int (*send)(const void*, size_t, int, int, void*, void*) = dlsym(RTLD_NEXT, "ncclSend");
  return send(data, count, type, peer, communicator, stream);
}
