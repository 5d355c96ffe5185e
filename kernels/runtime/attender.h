// The back end's attention, without the checks and counting of kernels/attention.h.
#pragma once

#include "kernels/attention.h"
#include "kernels/hopper_attention.h"

namespace weft::kernels {

/// The arguments of either pass. The forward one has no gradients.
struct AttentionCall {
  Attention attention;
  Qkv in;
  Tensor out;
  Tensor log_sums;
  Tensor d_out;
  Qkv d_in;

  bool backward() const { return static_cast<bool>(d_out); }
};

class Attender {
 public:
  Attender() = default;
  Attender(const Attender&) = delete;
  Attender& operator=(const Attender&) = delete;
  virtual ~Attender() = default;

  /// On the compute stream. On a GPU, `workspace` has gpu_workspace_bytes.
  virtual void attend(const AttentionCall& call, const Tensor& workspace) = 0;
};

std::unique_ptr<Attender> open_attender(Device& device);

// What follows needs no GPU, so that a dry run anywhere predicts a GPU's memory.

/// Whether the types, sizes and alignments are those of cuDNN's fused kernels. A pack reaches them
/// through segment_batches().
bool suits_cudnn(const AttentionCall& call);
/// Whether weft's own kernels would take the call on a Hopper GPU.
bool suits_hopper(const AttentionCall& call, bool deterministic);
hopper::Request hopper_request(const AttentionCall& call, bool deterministic);
/// Enough for the fused kernels, and for blocked attention in case cuDNN refuses the shape.
int64_t gpu_workspace_bytes(const AttentionCall& call, bool deterministic);

}  // namespace weft::kernels
