// The update on the device. A CPU takes the loops of host/update.cpp instead of packs, because the
// compiler vectorises those much better.
#include "kernels/update.h"

#include "kernels/host/update.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/update_rule.h"

namespace weft::portable {
namespace {

template <class T, class M>
struct UpdatePack {
  using Formula = kernels::UpdateFormula;

  UpdateView<T, M> view;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const UpdateMath& math = view.math;
    const int64_t at = row * view.stride + col;
    BitSums sums;
    // All loads are issued before any result is needed.
    Floats<W> weights = load_if_present<W>(view.master, at);
    const Floats<W> gradient = load_if_present<W>(view.gradient, at);
    Floats<W> first = load_if_present<W>(view.first, at);
    Floats<W> second = load_if_present<W>(view.second, at);
    Floats<W> direction =
        load_if_present<W>(view.formula == Formula::muon_step ? view.direction : nullptr, at);

    const uint32_t index = math.index_of(row, col);
    each_element<W>([&](int i) {
      sums.read += bits_of(weights[i]) + bits_of(first[i]) + bits_of(second[i]);
      if (view.formula == Formula::adamw) {
        first[i] = math.first_moment(first[i], gradient[i]);
        second[i] = math.second_moment(second[i], gradient[i]);
        weights[i] = math.adamw_weight(weights[i], first[i], second[i]);
      } else if (view.formula == Formula::sgd) {
        const float move = math.sgd_direction(weights[i], gradient[i], first[i]);
        weights[i] = math.sgd_weight(weights[i], move);
        first[i] = view.first != nullptr ? move : 0;
      } else if (view.formula == Formula::muon_direction) {
        first[i] = math.first_moment(first[i], gradient[i]);
        direction[i] = math.muon_direction(first[i], gradient[i]);
      } else if (view.formula == Formula::muon_step) {
        weights[i] = math.muon_weight(weights[i], direction[i]);
      }
      // Rounding leaves a stored value as it is, and so also the zero of an absent moment.
      first[i] = math.template as_stored<M>(first[i], index + static_cast<uint32_t>(i), 0);
      second[i] = math.template as_stored<M>(second[i], index + static_cast<uint32_t>(i), 1);
      sums.written += bits_of(weights[i]) + bits_of(first[i]) + bits_of(second[i]);
    });

    if (view.formula != Formula::checksum) {
      if (view.master != nullptr) store(view.master + at, weights);
      if (view.first != nullptr) store(view.first + at, first);
      if (view.second != nullptr) store(view.second + at, second);
      if (view.rounded != nullptr) store(view.rounded + at, weights);
      if (view.formula == Formula::muon_direction) store(view.direction + at, direction);
      if (view.clears) store(view.gradient + at, repeated<W>(0));
    }
    if (view.checksums != nullptr) add_to_checksums(sums);
  }

  template <int W, class Stored>
  WEFT_INLINE static Floats<W> load_if_present(const Stored* data, int64_t at) {
    return data != nullptr ? load<W>(data + at) : repeated<W>(0);
  }

  /// Makes one pair of atomics for each warp.
  WEFT_INLINE void add_to_checksums([[maybe_unused]] BitSums sums) const {
#ifdef __CUDACC__
#if __CUDA_ARCH__ >= 800
    const unsigned active = __activemask();
    sums.read = __reduce_add_sync(active, sums.read);
    sums.written = __reduce_add_sync(active, sums.written);
    const auto thread = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
    if (thread % warp_size != __ffs(static_cast<int>(active)) - 1) return;
#endif
    uint32_t* line = view.checksums + blockIdx.x % kernels::checksum_rows * kernels::checksum_cols;
    atomicAdd(line, sums.read);
    atomicAdd(line + 1, sums.written);
#endif
  }
};

template <class T, class M>
void launch_update(Stream& stream, const UpdateView<T, M>& view,
                   const kernels::UpdateTensors& tensors) {
  const bool packs_fit =
      aligned<wide<float>>({tensors.master, tensors.gradient, tensors.first_moment,
                            tensors.second_moment, tensors.rounded, tensors.direction});
  for_each_pack<wide<float>>(stream, "update", {tensors.any().rows, tensors.any().cols}, packs_fit,
                             UpdatePack<T, M>{view});
}

}  // namespace
}  // namespace weft::portable

namespace weft::kernels {

using namespace portable;

void update(Stream& stream, const Update& update, const UpdateTensors& tensors) {
  if (tensors.any().size() == 0) return;
  const Launch launch(stream, "update", checked_cost(update, tensors));
  if (launch.dry()) return;
#ifdef __CUDACC__
  with_update_view(update, tensors,
                   [&](const auto& view) { launch_update(stream, view, tensors); });
#else
  host::update(stream.device().host_threads(), update, tensors);
#endif
}

}  // namespace weft::kernels
