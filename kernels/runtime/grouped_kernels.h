// Chooses among the GPU's kernels for a grouped GEMM.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <span>

#include "kernels/cuda/grouped/problem.h"
#include "kernels/grouped_gemm.h"
#include "kernels/portable/routing_shapes.h"
#include "kernels/runtime/tuner.h"

namespace weft::kernels {

/// One of problem.h's products, with each factor in the orientation that it takes.
struct GroupedCall {
  using Product = grouped::Product;

  Product product;
  Tensor offsets;
  Tensor a;
  Tensor a_scale;
  Tensor b;
  Tensor b_scale;
  Tensor d;
  ActivationPass pass;  ///< Present only if `fuses_pass` accepts it.

  int64_t experts() const { return portable::experts_of(offsets); }
  bool fp8() const { return static_cast<bool>(a_scale); }
  bool accumulates() const { return product == Product::weight_gradient; }
  /// The sides of one expert's weights.
  int64_t out() const {
    return accumulates() ? d.rows / experts() : product == Product::forward ? d.cols : a.cols;
  }
  int64_t in() const { return product == Product::forward ? a.cols : d.cols; }
  int64_t flops() const { return 2 * rows() * out() * in(); }
  /// In a transpose, this leaves out most of the room between experts.
  int64_t rows() const {
    return accumulates() && fp8() ? a.cols - (experts() - 1) * expert_spacing : a.rows;
  }
};

struct GroupedChoice {
  std::optional<GroupedKernel> kernel;  ///< Read from the environment when it is first needed.
  std::map<std::array<int64_t, 6>, Tuner> tuners;
  /// Set during the loop over experts, whose GEMMs have shapes that depend on the routing.
  bool is_looping = false;
};

bool fuses_pass(Device& device, const GroupedCall& call);

/// Runs one product or two weight gradients of one matrix, and returns true, if this GPU has a
/// kernel for them. `scratch` has grouped::scratch_bytes. `overwrites` makes a weight gradient
/// start from zero.
bool launch_grouped(Stream& stream, std::span<const GroupedCall> calls, const Tensor& scratch,
                    bool overwrites);

}  // namespace weft::kernels
