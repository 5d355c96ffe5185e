// For LD_PRELOAD: fills a CPU build's slabs with NaNs. Linux gives out zeros, which hide a read of
// memory that was never written, whereas a GPU's memory holds whatever was there before.
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

int madvise(void* address, size_t bytes, int advice) {
  if (advice == MADV_HUGEPAGE) memset(address, 0xff, bytes);
  return (int)syscall(SYS_madvise, address, bytes, advice);
}
