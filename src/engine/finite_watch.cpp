#include "engine/finite_watch.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <sstream>
#include <utility>
#include <vector>

#include "engine/layer_norms.h"
#include "kernels/convert.h"
#include "kernels/elementwise.h"

namespace weft {
namespace {

/// Returns a host copy of `tensor`, whose memory is `storage`.
template <class T>
Tensor download_into(Stream& stream, const Tensor& tensor, std::vector<T>& storage) {
  storage.resize(divide_up(tensor.bytes(), sizeof(T)));
  const Tensor copy = Tensor::over(storage.data(), tensor.dtype, tensor.rows, tensor.cols);
  stream.transfer(tensor, copy);
  stream.synchronize();
  return copy;
}

bool all_finite(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace

FiniteWatch::FiniteWatch(Engine& engine)
    : engine_(engine),
      places_(std::ssize(engine.options().config.layers) + 2),
      earliest_pass_(2 * places_) {
  engine.observe(std::bind_front(&FiniteWatch::check, this));
}

FiniteWatch::~FiniteWatch() { engine_.observe({}); }

void FiniteWatch::check(const UnitParameters& unit, bool backward, const MicroBatch& batch,
                        const Tensor& rows) {
  const int64_t place =
      place_in_model(engine_.options().config, unit.parameters.at(0)->spec.parts.at(0).tensor.name);
  const int64_t pass = backward ? 2 * places_ - 1 - place : place;
  if (pass > earliest_pass_) return;

  // The rows are downloaded only if their sum is not finite.
  Stream& compute = engine_.device().compute();
  const Buffer sums = compute.allocate(DType::fp32, 1, rows.cols);
  kernels::fill(compute, 0, sums);
  kernels::add_column_sums(compute, rows, sums);
  std::vector<float> values;
  download_into(compute, sums, values);
  if (all_finite(values)) return;

  std::vector<std::byte> bytes;
  std::vector<int32_t> sample_of_row;
  const Tensor on_host = download_into(compute, rows, bytes);
  download_into(compute, batch.places.samples, sample_of_row);
  for (int64_t row = 0; row < rows.rows; ++row) {
    host::convert(on_host.row_range(row, 1),
                  Tensor::over(values.data(), DType::fp32, 1, rows.cols));
    const int32_t sample = sample_of_row.at(row);
    if (all_finite(values) || sample >= std::ssize(batch.samples)) continue;
    if (std::exchange(earliest_pass_, pass) > pass) samples_.clear();
    samples_.insert(batch.samples[sample]);
  }
}

std::optional<FirstBreak> FiniteWatch::first_break(World& world) const {
  std::array pass{earliest_pass_};
  world.min(pass);
  if (pass[0] == 2 * places_) return std::nullopt;
  const bool backward = pass[0] >= places_;
  FirstBreak first{backward ? 2 * places_ - 1 - pass[0] : pass[0], backward};
  const std::string own =
      earliest_pass_ == pass[0] ? fmt::format("{}", fmt::join(samples_, " ")) : "";
  for (const std::string& text : world.gather(own)) {
    std::istringstream numbers(text);
    for (int64_t sample = 0; numbers >> sample;) first.samples.insert(sample);
  }
  return first;
}

}  // namespace weft
