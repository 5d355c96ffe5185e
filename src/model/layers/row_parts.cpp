#include "model/layers/row_parts.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/elementwise.h"

namespace weft {
namespace {

// These are the rates of H100s on NVLink. Only their ratios matter, and a slower link only makes
// splitting pay more. They are fixed, so that every rank and every plan choose alike.
constexpr double gemm_rate = 730e12;
constexpr double fp8_gemm_rate = 1200e12;
constexpr double memory_rate = 2.8e12;
constexpr double link_rate = 360e9;
constexpr double collective_seconds = 15e-6;
constexpr double launch_seconds = 5e-6;
/// A GEMM runs in waves of one tile for each SM, and on average part of its last wave is idle.
constexpr int64_t tile_rows = 128;
constexpr double wave_elements = 132.0 * tile_rows * 256;
constexpr double idle_waves = 0.35;
/// A GEMM that leaves SMs to a collective is slower, so this share of the collective still shows.
constexpr double shared_fraction = 32.0 / 132;

/// Rows are cut only at eighths, and into at most four parts.
constexpr int cut_places = 8;
constexpr int most_parts = 4;

double flop_rate(const ModelContext& context) { return context.fp8 ? fp8_gemm_rate : gemm_rate; }

/// The time that a collective takes for each element of its whole matrix.
double link_seconds_per_element(const ModelContext& context) {
  const double ranks = context.tensor_ranks.size();
  return static_cast<double>(size_of(context.dtype)) * (ranks - 1) / ranks / link_rate;
}

/// Views a matrix in token order as one long row for each rank, and returns the part's columns.
Tensor strided_view(const RowPart& part, const Tensor& all) {
  return all.reshaped(part.ranks, all.size() / part.ranks)
      .col_range(part.first * all.cols, part.count * all.cols);
}

void copy_any_type(Stream& compute, const Tensor& from, const Tensor& to) {
  size_of(from.dtype) == 1 ? compute.transfer(from, to) : kernels::copy(compute, from, to);
}

}  // namespace

void RowPart::pack(Stream& compute, const Tensor& all, const Tensor& block) const {
  copy_any_type(compute, strided_view(*this, all), block.reshaped(ranks, count * all.cols));
}

void RowPart::unpack(Stream& compute, const Tensor& block, const Tensor& all) const {
  copy_any_type(compute, block.reshaped(ranks, count * all.cols), strided_view(*this, all));
}

RowParts RowParts::for_mlp(const ModelContext& context, int64_t width) {
  const int64_t hidden = context.config.hidden;
  const int64_t expanded = context.config.activation.gated ? 2 * width : width;
  // The third product is the input gradient of the second.
  return {
      context, {{hidden, expanded, hidden}, {width, hidden, hidden}, {hidden, width, hidden}}, 0};
}

const std::vector<RowPart>& RowParts::get() const {
  if (own_rows_ != context_.rows.own_rows) {
    own_rows_ = context_.rows.own_rows;
    parts_ = choose();
  }
  return parts_;
}

std::vector<RowPart> RowParts::choose() const {
  const int ranks = context_.tensor_ranks.size();
  std::vector<RowPart> best{{0, own_rows_, ranks}};
  // An adapter finds its dropout masks by the rows' numbers, so it needs all rows in token order.
  if (ranks == 1 || context_.config.adapters.dropout > 0) return best;

  // Cuts after each of the `places` equal shares that `is_cut` accepts. Every block but the last is
  // a multiple of `unit` rows.
  const auto cut = [&](int places, int64_t unit, const auto& is_cut) {
    const int64_t step = unit / std::gcd<int64_t>(unit, ranks);
    std::vector<RowPart> parts;
    int64_t first = 0;
    for (int place = 1; place <= places; ++place) {
      const int64_t end = place == places ? own_rows_ : own_rows_ * place / places / step * step;
      if (end == first || (place < places && !is_cut(place))) continue;
      parts.push_back({first, end - first, ranks});
      first = end;
    }
    return parts;
  };
  if (const std::optional<int> count = context_.mesh.layout().tensor_parts) {
    return cut(*count, context_.fp8 ? kernels::fp8_unit : 1, [](int) { return true; });
  }
  // On a CPU, the cores that would communicate are the ones that multiply.
  if (!context_.compute.device().options().gpu) return best;

  double least = estimate_seconds(best);
  for (unsigned cuts = 1; cuts < 1U << (cut_places - 1); ++cuts) {
    if (std::popcount(cuts) >= most_parts) continue;
    std::vector<RowPart> parts =
        cut(cut_places, tile_rows, [&](int place) { return (cuts >> (place - 1) & 1U) != 0; });
    if (const double seconds = estimate_seconds(parts); seconds < least) {
      least = seconds;
      best = std::move(parts);
    }
  }
  return best;
}

// A GEMM and then a sum take as long as a gather and then that GEMM, with the parts reversed.
double RowParts::estimate_seconds(const std::vector<RowPart>& parts) const {
  const auto copied_bytes = static_cast<double>(2 * copied_cols_ * size_of(context_.dtype));
  double total = 0;
  for (const Product& product : products_) {
    const auto inputs = static_cast<double>(product.inputs);
    const auto outputs = static_cast<double>(product.outputs);
    const auto communicated = static_cast<double>(product.communicated);
    double arrived = 0;
    double multiplied = 0;
    double waited = 0;
    for (const RowPart& part : parts) {
      const auto rows = static_cast<double>(part.count * part.ranks);
      arrived += collective_seconds + rows * communicated * link_seconds_per_element(context_);
      waited += std::max(arrived - multiplied, 0.0);
      multiplied = std::max(multiplied, arrived) + launch_seconds +
                   2 * inputs * (rows * outputs + idle_waves * wave_elements) / flop_rate(context_);
      if (parts.size() > 1 && keeps_token_order()) {
        multiplied += launch_seconds + rows * copied_bytes / memory_rate;
      }
    }
    total += multiplied + shared_fraction * (arrived - waited);
  }
  return total;
}

int64_t width_that_hides_a_collective(const ModelContext& context) {
  return static_cast<int64_t>(link_seconds_per_element(context) * flop_rate(context) / 2);
}

}  // namespace weft
