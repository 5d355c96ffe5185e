// How kernels share a GPU with collectives, whose thread blocks take whole SMs. A persistent kernel
// has one block for each SM. If it starts first, it keeps the collective waiting until it ends. If
// it starts second and deals its work in advance, some of its blocks start late, and it takes up to
// twice as long. In both cases nothing overlaps.
#pragma once

#include <array>
#include <deque>
#include <string_view>
#include <unordered_map>

#include "kernels/device.h"
#include "kernels/kernel_shapes.h"

namespace weft::kernels {

/// Predicts which collectives will be running when each kernel starts. The host runs far ahead of
/// the GPU, so it cannot look. A wrong prediction costs only time.
class Sharing {
 public:
  struct Gpu {
    int multiprocessors = 0;
    double flops = 0;  ///< The rate of a large GEMM in 16 bits.
    double memory_bandwidth = 0;
    bool limits_gemms = false;  ///< Whether dense GEMMs leave SMs to collectives.
  };

  /// The next rows of a GEMM, and the SMs that they may take, where 0 means all.
  struct Piece {
    int64_t rows = 0;
    int multiprocessors = 0;
  };

  /// Returns the SMs that a GEMM does without. Its blocks start in pairs, as those of NCCL do.
  static constexpr int room_for(int taken) { return (taken + 1) / 2 * 2; }

  /// Nothing is predicted before this call.
  void describe(const Gpu& gpu) { gpu_ = gpu; }
  /// Says whether a collective may start at any time. Long grouped GEMMs then launch several waves
  /// of blocks, which the GPU gives to whichever SMs are free.
  void expect_collectives(bool expected) { expects_collectives_ = expected; }

  /// Says that a call is about to be queued on `stream`.
  void expect_call(Stream& stream, int multiprocessors, double seconds);
  /// For an all-to-all of `bytes` within a node that is queued only after the kernels beside it.
  void leave_room(int multiprocessors, int64_t bytes);

  /// Streams and launches report their work with these three.
  void note_record(Stream::Role role, const Event& event);
  void note_wait(const Event& event);
  void note_kernel(std::string_view kernel, Cost cost);

  /// Cuts a GEMM where the collectives beside it will end, unless that costs more than it saves.
  Piece next_piece(std::string_view kernel, const GemmShape& rest) const;
  /// Returns the number of blocks for the grouped GEMM that was noted last, whose cost is in 16-bit
  /// operations.
  int blocks_for(int64_t flops, int multiprocessors) const;
  /// For a kernel that takes its work dynamically, and so only has to start second. Holds `compute`
  /// back until the next call on activations has begun.
  void let_call_start(Stream& compute);

 private:
  struct Load {
    int multiprocessors = 0;
    double end = 0;
  };
  struct Mark {
    double time = 0;
    int64_t calls = 0;  ///< How many calls on activations are complete at this event.
  };

  void add_load(Stream::Role role, int multiprocessors, double seconds);
  int taken_at(double time) const;
  /// Returns for how long after `time` the collectives need as much room as they do then.
  double crowded_for(double time) const;
  double flop_rate(std::string_view kernel) const;

  Gpu gpu_;
  bool expects_collectives_ = false;
  double kernel_start_ = 0;  ///< When the last kernel starts, and `now_` when it ends.
  double now_ = 0;
  std::array<Load, Stream::role_count> loads_{};
  std::unordered_map<const void*, Mark> marks_;  ///< By handle, of which a GPU reuses a few.
  int64_t calls_ = 0;
  /// An event just before each call on activations that the compute stream has not waited for.
  std::deque<Event> starts_;
};

Sharing& sharing_of(Device& device);
/// Describes a real GPU to its Sharing. Dense GEMMs are limited only where they are persistent.
void start_sharing(Device& device, Sharing::Gpu rates);

}  // namespace weft::kernels
