// The optimizer update on a CPU. It is compiled for the CPU in every build.
#include "kernels/host/update.h"

#include <algorithm>
#include <atomic>

#include "kernels/portable/host_loop.h"
#include "kernels/portable/update_rule.h"
#include "kernels/runtime/host_launch.h"

namespace weft {
namespace {

using namespace portable;

// A run of this many weights stays in the L1 cache for the short loops that follow its update.
constexpr int run_length = 1024;

/// Sums the bit patterns of a run of masters or moments, if there are any.
template <class Stored>
uint32_t sum_bits(const Stored* values, int64_t at, int count) {
  if (values == nullptr) return 0;
  uint32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += bits_of(to_float(values[at + i]));
  return sum;
}

template <class T, class M>
uint32_t sum_state(const UpdateView<T, M>& view, int64_t at, int count) {
  if (view.checksums == nullptr) return 0;
  return sum_bits(view.master, at, count) + sum_bits(view.first, at, count) +
         sum_bits(view.second, at, count);
}

/// Stores a moment that UpdateMath::as_stored() has rounded, and returns its bit pattern.
template <class M>
uint32_t put_moment(M& place, float moment) {
  if constexpr (std::is_same_v<M, Bf16>) {
    place = static_cast<Bf16>(bits_of(moment) >> 16);
  } else {
    place = moment;
  }
  return bits_of(moment);
}

/// AdamW sums its bits in the same loop, since it is by far the most common formula.
template <class T, class M>
BitSums run_adamw(const UpdateView<T, M>& view, int64_t at, int count, uint32_t index) {
  const UpdateMath math = view.math;
  float* master = view.master + at;
  const float* gradient = view.gradient + at;
  M* firsts = view.first + at;
  M* seconds = view.second + at;
  uint32_t read = 0;
  uint32_t written = 0;
#pragma omp simd reduction(+ : read, written)
  for (int i = 0; i < count; ++i) {
    const float old_first = to_float(firsts[i]);
    const float old_second = to_float(seconds[i]);
    read += bits_of(master[i]) + bits_of(old_first) + bits_of(old_second);
    const float first = math.first_moment(old_first, gradient[i]);
    const float second = math.second_moment(old_second, gradient[i]);
    const float weight = math.adamw_weight(master[i], first, second);
    const uint32_t place = index + static_cast<uint32_t>(i);
    master[i] = weight;
    written += bits_of(weight) + put_moment(firsts[i], math.as_stored<M>(first, place, 0)) +
               put_moment(seconds[i], math.as_stored<M>(second, place, 1));
  }
  return {read, written};
}

template <class T, class M>
BitSums run_other_formula(const UpdateView<T, M>& view, int64_t at, int count, uint32_t index) {
  using Formula = kernels::UpdateFormula;
  const UpdateMath math = view.math;
  const uint32_t read = sum_state(view, at, count);
  if (view.formula == Formula::checksum) return {read, read};
  const auto each = [&](const auto& body) {
#pragma omp simd
    for (int i = 0; i < count; ++i) body(at + i, index + static_cast<uint32_t>(i));
  };
  float* master = view.master;
  const float* gradient = view.gradient;
  M* momenta = view.first;
  Bf16* direction = view.direction;
  if (view.formula == Formula::muon_direction) {
    each([=](int64_t i, uint32_t place) {
      const float momentum = math.first_moment(to_float(momenta[i]), gradient[i]);
      direction[i] = to_bf16(math.muon_direction(momentum, gradient[i]));
      put_moment(momenta[i], math.as_stored<M>(momentum, place, 0));
    });
  } else if (view.formula == Formula::muon_step) {
    each([=](int64_t i, uint32_t) {
      master[i] = math.muon_weight(master[i], to_float(direction[i]));
    });
  } else if (momenta != nullptr) {
    each([=](int64_t i, uint32_t place) {
      const float move = math.sgd_direction(master[i], gradient[i], to_float(momenta[i]));
      master[i] = math.sgd_weight(master[i], move);
      put_moment(momenta[i], math.as_stored<M>(move, place, 0));
    });
  } else {
    each([=](int64_t i, uint32_t) {
      master[i] = math.sgd_weight(master[i], math.sgd_direction(master[i], gradient[i], 0));
    });
  }
  return {read, sum_state(view, at, count)};
}

template <class T, class M>
BitSums update_run(const UpdateView<T, M>& view, int64_t row, int64_t col, int count) {
  const int64_t at = row * view.stride + col;
  const uint32_t index = view.math.index_of(row, col);
  const BitSums sums = view.formula == kernels::UpdateFormula::adamw
                           ? run_adamw(view, at, count, index)
                           : run_other_formula(view, at, count, index);
  if (view.rounded != nullptr) {
    T* rounded = view.rounded + at;
    const float* master = view.master + at;
#pragma omp simd
    for (int i = 0; i < count; ++i) rounded[i] = round_to<T>(master[i]);
  }
  if (view.clears) std::fill_n(view.gradient + at, count, 0.0F);
  return sums;
}

}  // namespace

void host::update(int threads, const kernels::Update& update,
                  const kernels::UpdateTensors& tensors) {
  const int64_t cols = tensors.any().cols;
  const int64_t runs = divide_up(cols, run_length);
  const int64_t tasks = tensors.any().rows * runs;
  with_update_view(update, tensors, [&](const auto& view) {
    const auto loop = [cols, runs, view](int64_t first, int64_t last) {
      BitSums total;
      for (int64_t task = first; task < last; ++task) {
        const int64_t col = task % runs * run_length;
        const auto count = static_cast<int>(std::min<int64_t>(run_length, cols - col));
        const BitSums sums = update_run(view, task / runs, col, count);
        total.read += sums.read;
        total.written += sums.written;
      }
      if (view.checksums == nullptr) return;
      std::atomic_ref<uint32_t>{view.checksums[0]} += total.read;
      std::atomic_ref<uint32_t>{view.checksums[1]} += total.written;
    };
    spread(threads_worth_waking(threads, tasks, tensors.any().size()), tasks, vectorised(loop));
  });
}

void kernels::update_on_host(Device& device, const Update& update, const UpdateTensors& tensors) {
  if (tensors.any().size() == 0) return;
  const HostLaunch launch(device, "update_on_host", checked_cost(update, tensors));
  if (!device.dry()) host::update(device.host_threads(), update, tensors);
}

}  // namespace weft
