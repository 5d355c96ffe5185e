#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <limits>

namespace weft {

/// Weight gradients that a block's backward pass holds back, so that they can run while it waits
/// for a collective. The block runs any that are left before it ends.
class PostponedWork {
 public:
  /// A GEMM's `width` is the sharded side of its weight, and so measures its time.
  void add(int64_t width, std::function<void()> work) {
    waiting_.push_back({width, std::move(work)});
  }

  /// Runs the oldest GEMMs until their widths add up to `width`.
  void run(int64_t width = std::numeric_limits<int64_t>::max()) {
    for (; width > 0 && !waiting_.empty(); waiting_.pop_front()) {
      waiting_.front().work();
      width -= waiting_.front().width;
    }
  }

  void run_newest() {
    if (waiting_.empty()) return;
    waiting_.back().work();
    waiting_.pop_back();
  }

 private:
  struct Entry {
    int64_t width = 0;
    std::function<void()> work;
  };

  std::deque<Entry> waiting_;
};

}  // namespace weft
