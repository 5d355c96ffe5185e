#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "kernels/tensor.h"

namespace weft {

class Arena;

/// A tensor that owns its memory. Freeing is ordered on the compute stream, so a buffer that
/// another stream uses must live until the compute stream has waited for that use.
class Buffer : public Tensor {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

 private:
  friend class Arena;
  Arena* arena_ = nullptr;
};

/// A memory allocator that carves buffers out of large slabs, so that a step never calls the
/// driver. Offsets depend only on the sequence of requests, so one slab of a dry run's `peak_bytes`
/// fits the real run exactly.
class Arena {
 public:
  using Slab = std::shared_ptr<void>;
  using SlabSource = std::function<Slab(int64_t bytes)>;
  static constexpr int64_t alignment = 256;

  /// Without a source the arena only counts bytes, and its addresses must not be dereferenced.
  explicit Arena(SlabSource source = {});
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Replaces all slabs with a single one of `bytes`, and resets the peak. No buffer may be alive.
  void reserve(int64_t bytes);

  /// Returns uninitialised memory that is never null, even for an empty shape. Adds a slab if none
  /// has room.
  Buffer allocate(DType dtype, int64_t rows, int64_t cols);

  int64_t live_bytes() const { return live_bytes_; }
  /// The most memory that was ever needed at once, including the gaps between buffers.
  int64_t peak_bytes() const;
  int64_t slab_count() const { return static_cast<int64_t>(regions_.size()); }

 private:
  friend class Buffer;

  struct Region {
    Slab slab;
    std::byte* base = nullptr;
    int64_t bytes = 0;
    int64_t high_water = 0;
    /// The buffers and the gaps between them. See Extents in kernels/runtime/arena.cpp.
    std::map<int64_t, int64_t> taken;
  };

  void add_slab(int64_t bytes);
  void release(void* data) noexcept;

  SlabSource source_;
  std::vector<Region> regions_;
  int64_t live_bytes_ = 0;
};

}  // namespace weft
