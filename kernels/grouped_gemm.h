// The GEMMs of a linear layer whose rows are sorted by expert. `offsets` is on the device and is
// described in routing.h. `weights` stacks the experts' matrices as [experts * out, in]. Rows past
// the last offset are neither read nor written.
//
// In fp8, activations and their gradients must be cast with these offsets, and weights without.
//
// On a GPU from Ampere on, one kernel handles fp8 matrices, and 16-bit matrices whose rows are
// 16-byte aligned and a multiple of 8 wide. Every other case loops over the experts, for which the
// host must first wait for the offsets.
#pragma once

#include <initializer_list>
#include <string>

#include "kernels/activation_pass.h"
#include "kernels/fp8.h"

namespace weft::kernels {

/// out[rows of e] = x[rows of e] weights[e]^T
void grouped_forward(Stream& stream, const Tensor& offsets, const Factor& x, const Factor& weights,
                     const Tensor& out, const ActivationPass& pass = {});

/// d_x[rows of e] = d_out[rows of e] weights[e]
void grouped_input_gradient(Stream& stream, const Tensor& offsets, const Factor& d_out,
                            const Factor& weights, const Tensor& d_x,
                            const ActivationPass& pass = {});

/// The operands of one weight gradient.
struct GradientTerm {
  Tensor offsets;
  Factor x;
  Factor d_out;
};

/// d_weights[e] += d_out[rows of e]^T x[rows of e], in fp32, for one or two terms. Where it can, it
/// reads and writes `d_weights` only once. The gradient of an expert without rows is not touched,
/// but with `overwrites` the sum starts from zero for every expert.
void add_grouped_weight_gradients(Stream& stream, std::initializer_list<GradientTerm> terms,
                                  const Tensor& d_weights, bool overwrites = false);

/// Hopper has weft's own kernels with wgmma. In fp8 it has those only for weight gradients, and
/// CUTLASS's for all three, and `fastest` times the two. Other GPUs have weft's kernels with
/// mma.sync.
enum class GroupedKernel { fastest, cutlass, wgmma, mma };

/// Takes that kernel wherever it can run. The default is the one that the environment variable
/// WEFT_GROUPED_KERNEL names, or else `fastest`.
void prefer_grouped_kernel(Device& device, GroupedKernel kernel);

/// Says why experts of this type and hidden size are slower than they could be on this device.
/// Empty if they are not.
std::string slow_grouped_path(Device& device, DType dtype, int64_t hidden);

}  // namespace weft::kernels
