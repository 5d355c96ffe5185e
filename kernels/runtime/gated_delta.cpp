// The gated delta rule in chunks of 64 tokens, as in "Gated Delta Networks" (Yang, Kautz and
// Hatamizadeh, 2024). All products are batched GEMMs, and only two of them wait for the chunk
// before.
//
// In one chunk, let D[i, j] be the decay from token j to token i, a[i] that from the chunk's start,
// b[j] that to its end, and c that across it. All are 0 across the start of a sequence. Then:
//
//   A = beta (K K^T) * D below the diagonal       P = (Q K^T) * D
//   T = (I + A)^-1                                W = T (-beta a K)
//   U = T (beta V) + W S                          the values that the tokens really write
//   out = (a Q) S + P U                           next S = c S + (b K)^T U
#include "kernels/gated_delta.h"

#include <cmath>
#include <deque>

#include "kernels/elementwise.h"
#include "kernels/portable/delta_steps.h"
#include "kernels/runs.h"
#include "kernels/runtime/state.h"

namespace weft::kernels {
namespace {

using delta::chunk;

/// A stack of equal matrices, one for each tile.
struct TileStack {
  Tensor all;
  int64_t height = 0;
  bool is_transposed = false;

  operator const Tensor&() const { return all; }
  TileStack transposed() const { return {all, height, true}; }
  Tensor first() const { return all.row_range(0, height); }
};

class ChunkedDelta {
 public:
  /// Runs the forward pass as far as the states and the values that are written.
  ChunkedDelta(Stream& stream, const GatedDelta& rule, const DeltaRows& in, const Tensor& state)
      : stream_(stream), tiles_{rule, in}, dtype_(in.q.dtype) {
    const int64_t rows = rule.samples * rule.length;
    expect(rule.value_heads % rule.key_heads == 0 && rule.positions.size() == rows &&
               in.q.rows == rows && in.q.cols == rule.key_heads * rule.key_size &&
               in.v.cols == rule.value_heads * rule.value_size,
           "whole heads, and a position for each row");
    tiles_.gates = {by_slot(DType::fp32), by_slot(DType::fp64), by_slot(DType::i32)};
    delta::compute_gates(stream, tiles_);
    for (TileStack* factor : {&q_, &k_, &reading_q_, &writing_k_}) *factor = stack(rule.key_size);
    for (TileStack* square : {&kk_, &qk_}) *square = stack(chunk, DType::fp32);
    for (TileStack* square : {&p_, &inverse_}) *square = stack(chunk);
    w_ = stack(rule.key_size);
    u_ = stack(rule.value_size);

    const size_t kept = buffers_.size();
    const TileStack erasing_k = stack(rule.key_size);
    const TileStack written_v = stack(rule.value_size);
    const TileStack a = stack(chunk, DType::fp32);
    delta::spread(stream, tiles_, {q_, k_, reading_q_, writing_k_, erasing_k, written_v});
    multiply(k_, k_.transposed(), kk_);
    multiply(q_, k_.transposed(), qk_);
    delta::mask(stream, tiles_, kk_, qk_, a, p_);
    delta::invert(stream, a, inverse_);
    multiply(inverse_, erasing_k, w_);
    multiply(inverse_, written_v, u_);
    buffers_.resize(kept);

    states_ = state_stack();
    const TileStack running = state ? TileStack{state, rule.key_size} : zero_states();
    for (int64_t index = 0; index < tiles_.chunks(); ++index) {
      delta::advance(stream, tiles_, index, running, of_chunk(states_, index), /*adds=*/false);
      add_product(of_chunk(w_, index), of_chunk(states_, index), of_chunk(u_, index));
      add_product(of_chunk(writing_k_, index).transposed(), of_chunk(u_, index), running);
    }
  }

  void write_output(const Tensor& out) {
    const TileStack tiled = product(reading_q_, states_);
    add_product(p_, u_, tiled);
    delta::retile(stream_, tiles_, delta::Towards::rows, out, tiled);
  }

  void backward(const Tensor& d_rows, const DeltaRows& d_in, const Tensor& d_log_rates,
                const Tensor& d_decay_biases) {
    const GatedDelta& rule = tiles_.rule;
    const TileStack d_out = stack(rule.value_size);
    delta::retile(stream_, tiles_, delta::Towards::tiles, d_rows, d_out);
    const TileStack d_u = product(p_.transposed(), d_out);
    // Each tile first holds what its output adds to the gradient of its own state, and then the
    // whole gradient of the next state.
    const TileStack d_states = state_stack();
    multiply(reading_q_.transposed(), d_out, d_states);
    const TileStack running = zero_states();
    for (int64_t index = tiles_.chunks(); index-- > 0;) {
      delta::advance(stream_, tiles_, index, running, of_chunk(d_states, index), /*adds=*/true);
      add_product(of_chunk(writing_k_, index), of_chunk(d_states, index), of_chunk(d_u, index));
      add_product(of_chunk(w_, index).transposed(), of_chunk(d_u, index), running);
    }

    // The gradient of A is -R U^T, where R = T^T dU is that of beta V.
    const TileStack r = product(inverse_.transposed(), d_u);
    const TileStack d_p = stack(chunk, DType::fp32);
    const TileStack minus_d_a = stack(chunk, DType::fp32);
    multiply(d_out, u_.transposed(), d_p);
    multiply(r, u_.transposed(), minus_d_a);
    // From here on, gradients take the place of values that are no longer needed.
    const TileStack d_kk = inverse_;
    const TileStack d_qk = p_;
    const delta::GateGradients d_gates{by_slot(DType::fp32), by_slot(DType::fp32),
                                       by_slot(DType::fp32)};
    delta::mask_backward(stream_, tiles_, {kk_, qk_, minus_d_a, d_p, d_kk, d_qk}, d_gates);
    const TileStack d_q = product(d_qk, k_);
    const TileStack d_k = product(d_qk.transposed(), q_);
    add_product(d_kk, k_, d_k);
    add_product(d_kk.transposed(), k_, d_k);
    multiply(d_out, states_.transposed(), reading_q_);
    multiply(u_, d_states.transposed(), writing_k_);
    multiply(r, states_.transposed(), w_);
    delta::spread_backward(stream_, tiles_, {q_, k_}, {d_q, d_k, reading_q_, writing_k_, w_, r},
                           d_p, d_gates, d_in.v);
    const float query_length = 1 / std::sqrt(static_cast<float>(rule.key_size));
    delta::normalise_backward(stream_, tiles_, query_length, tiles_.in.q, d_q, d_in.q);
    delta::normalise_backward(stream_, tiles_, 1, tiles_.in.k, d_k, d_in.k);

    const int64_t count = tiles_.count();
    const int64_t state_size = rule.key_size * rule.value_size;
    const Tensor dots = allocate(DType::fp32, count, 1);
    const Tensor terms = allocate(DType::fp32, 2, count);
    dot_runs(stream_, states_.all.reshaped(count, state_size),
             d_states.all.reshaped(count, state_size), {}, dots);
    delta::gates_backward(stream_, tiles_, d_gates, dots, d_in, terms);
    const auto by_head = [&](int64_t row) {
      return terms.row_range(row, 1).reshaped(count / rule.value_heads, rule.value_heads);
    };
    add_column_sums(stream_, by_head(0), d_log_rates);
    add_column_sums(stream_, by_head(1), d_decay_biases);
  }

 private:
  Tensor allocate(DType dtype, int64_t rows, int64_t cols) {
    return buffers_.emplace_back(stream_.allocate(dtype, rows, cols));
  }
  Tensor by_slot(DType dtype) { return allocate(dtype, tiles_.count(), chunk); }
  TileStack stack(int64_t cols) { return stack(cols, dtype_); }
  TileStack stack(int64_t cols, DType dtype) {
    return {allocate(dtype, tiles_.count() * chunk, cols), chunk};
  }
  TileStack state_stack() {
    const GatedDelta& rule = tiles_.rule;
    return {allocate(dtype_, tiles_.count() * rule.key_size, rule.value_size), rule.key_size};
  }
  TileStack zero_states() {
    const GatedDelta& rule = tiles_.rule;
    const Tensor states =
        allocate(DType::fp32, tiles_.per_chunk() * rule.key_size, rule.value_size);
    fill(stream_, 0, states);
    return {states, rule.key_size};
  }
  TileStack of_chunk(const TileStack& whole, int64_t index) const {
    const int64_t rows = tiles_.per_chunk() * whole.height;
    return {whole.all.row_range(index * rows, rows), whole.height};
  }

  void multiply(const TileStack& a, const TileStack& b, const TileStack& out, bool adds = false) {
    const Gemm first{.a = a.first(),
                     .transpose_a = a.is_transposed,
                     .b = b.first(),
                     .transpose_b = b.is_transposed,
                     .addend = adds ? out.first() : Tensor{},
                     .out = out.first()};
    const int64_t bytes = a.all.bytes() + b.all.bytes() + (adds ? 2 : 1) * out.all.bytes();
    const Launch launch(stream_, "gemm_batched", {bytes, 2 * out.all.size() * depth_of(first)});
    if (launch.dry()) return;
    stream_.device().state().multiplier->multiply(
        first, {out.all.rows / out.height, first.a.size(), first.b.size(), first.out.size()});
  }
  void add_product(const TileStack& a, const TileStack& b, const TileStack& out) {
    multiply(a, b, out, /*adds=*/true);
  }
  /// For a result with a row for each slot, where `b` is not transposed.
  TileStack product(const TileStack& a, const TileStack& b) {
    const TileStack out = stack(b.all.cols);
    multiply(a, b, out);
    return out;
  }

  Stream& stream_;
  delta::Tiles tiles_;
  DType dtype_;
  std::deque<Buffer> buffers_;
  TileStack q_, k_, reading_q_, writing_k_;
  TileStack kk_, qk_, p_, inverse_;
  TileStack w_, u_;
  TileStack states_;  ///< Each tile's state before its first token.
};

}  // namespace

void gated_delta_forward(Stream& stream, const GatedDelta& rule, const DeltaRows& in,
                         const Tensor& out, const Tensor& state) {
  if (out.size() > 0) ChunkedDelta(stream, rule, in, state).write_output(out);
}

void gated_delta_backward(Stream& stream, const GatedDelta& rule, const DeltaRows& in,
                          const Tensor& d_out, const DeltaRows& d_in, const Tensor& d_log_rates,
                          const Tensor& d_decay_biases) {
  if (d_out.size() == 0) return;
  ChunkedDelta(stream, rule, in, {}).backward(d_out, d_in, d_log_rates, d_decay_biases);
}

}  // namespace weft::kernels
