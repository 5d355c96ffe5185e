#include "hub/widened_weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "architecture/families/fields.h"

namespace weft::hub {
namespace {

constexpr int64_t mx_block = 32;

/// Returns the value of every code of a small float, whose highest bit is the sign.
template <int ExponentBits, int MantissaBits>
std::array<float, 2 << (ExponentBits + MantissaBits)> small_floats() {
  constexpr int half = 1 << (ExponentBits + MantissaBits);
  constexpr int bias = (1 << (ExponentBits - 1)) - 1;
  std::array<float, 2 << (ExponentBits + MantissaBits)> values{};
  for (int code = 0; code < half; ++code) {
    const int exponent = code >> MantissaBits;
    const int mantissa = code % (1 << MantissaBits) + (exponent > 0 ? 1 << MantissaBits : 0);
    values[code] =
        std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - MantissaBits);
    values[half + code] = -values[code];
  }
  return values;
}

bool scales_fit(const Quantization& format, const NamedTensor& codes, const NamedTensor& scales) {
  std::vector<int64_t> shape = codes.shape;
  if (format.is_mxfp4) {
    if (shape.size() != 4 || shape.back() != mx_block / 2) return false;
    shape.pop_back();
    return shape == scales.shape;
  }
  if (shape.size() < 2) return false;
  shape.end()[-2] = divide_up(shape.end()[-2], format.block_rows);
  shape.back() = divide_up(shape.back(), format.block_cols);
  return scales.size() == 1 || shape == scales.shape;
}

}  // namespace

std::optional<Quantization> take_quantization(nlohmann::json& config) {
  const char* key = "quantization_config";
  const std::optional<families::Fields> options = families::Fields(config, nullptr).object(key);
  if (!options || !options->has("quant_method")) return std::nullopt;
  const std::string method = options->text("quant_method");
  if (method != "fp8" && method != "mxfp4") return std::nullopt;
  Quantization format{.is_mxfp4 = method == "mxfp4"};
  if (options->has("weight_block_size")) {
    const std::vector<int64_t> sizes = options->indices("weight_block_size");
    if (sizes.size() != 2 || std::ranges::min(sizes) < 1 ||
        std::ranges::max(sizes) > families::max_width) {
      options->reject("weight_block_size", "must be a block's rows and columns");
    }
    format.block_rows = sizes[0];
    format.block_cols = sizes[1];
  }
  config.erase(key);
  return format;
}

WidenedWeights::WidenedWeights(std::unique_ptr<StoredWeights> files, const Quantization& format,
                               const std::string& origin)
    : files_(std::move(files)), format_(format) {
  std::map<std::string, NamedTensor> plain;
  std::map<std::string, NamedTensor> others;
  for (const NamedTensor& tensor : files_->tensors()) plain[tensor.name] = tensor;
  for (const NamedTensor& tensor : files_->non_weights()) others[tensor.name] = tensor;

  for (const NamedTensor& codes : files_->non_weights()) {
    const std::string_view ending = format.is_mxfp4 ? "_blocks" : "";
    if (!codes.name.ends_with(ending) ||
        !files_->has_bytes(codes.name, format.is_mxfp4 ? "U8" : "F8_E4M3")) {
      continue;
    }
    const std::string name = codes.name.substr(0, codes.name.size() - ending.size());
    const std::string scales_name = name + (format.is_mxfp4 ? "_scales" : "_scale_inv");
    const auto scales = (format.is_mxfp4 ? others : plain).extract(scales_name);
    if (scales.empty() || (format.is_mxfp4 && !files_->has_bytes(scales_name, "U8"))) {
      refuse("{} holds {} without its {}. Copy or download the model again.", origin, codes.name,
             scales_name);
    }
    if (!scales_fit(format, codes, scales.mapped())) {
      refuse("{}: {} is [{}], which does not fit the [{}] of {}. Check quantization_config.",
             origin, scales_name, fmt::join(scales.mapped().shape, ", "),
             fmt::join(codes.shape, ", "), codes.name);
    }
    const std::vector<int64_t>& shape = codes.shape;
    const NamedTensor widened{
        name, format.is_mxfp4 ? std::vector{shape[0], shape[2] * mx_block, shape[1]} : shape};
    if (!plain.emplace(name, widened).second) refuse("{} holds {} twice.", origin, name);
    others.erase(codes.name);
    quantized_[name] = {codes, scales.mapped()};
  }
  for (const auto& [name, tensor] : plain) {
    // These serve only to quantise activations in inference.
    if (!name.ends_with("activation_scale")) tensors_.push_back(tensor);
  }
  for (const auto& [name, tensor] : others) non_weights_.push_back(tensor);
}

void WidenedWeights::read(const std::string& name, const Box& box, const Tensor& out) {
  const auto found = quantized_.find(name);
  if (found == quantized_.end()) return files_->read(name, box, out);
  if (box.size() == 0) return;
  format_.is_mxfp4 ? read_mxfp4(found->second, box, out) : read_fp8(found->second, box, out);
}

void WidenedWeights::read_fp8(const Quantized& tensor, const Box& box, const Tensor& out) {
  static const auto numbers = [] {
    auto values = small_floats<4, 3>();
    values[0x7f] = values[0xff] = std::numeric_limits<float>::quiet_NaN();
    return values;
  }();
  const auto& [codes, scales] = tensor;
  const bool is_blocked = scales.size() > 1;
  const int64_t height = codes.shape.end()[-2];
  const int64_t block_cols = is_blocked ? format_.block_cols : codes.cols();
  std::vector<uint8_t> bytes(box.cols);
  std::vector<float> factors(scales.cols());
  int64_t factors_row = -1;
  for (int64_t row = box.row; row < box.row + box.rows; ++row) {
    const int64_t wanted = is_blocked ? row / height * divide_up(height, format_.block_rows) +
                                            row % height / format_.block_rows
                                      : 0;
    if (std::exchange(factors_row, wanted) != wanted) {
      files_->read(scales.name, {wanted, 0, 1, scales.cols()},
                   Tensor::over(factors.data(), DType::fp32, 1, scales.cols()));
    }
    files_->read_bytes(codes.name, row * codes.cols() + box.col, bytes);
    float* values = out.as<float>() + (row - box.row) * out.stride;
    for (int64_t col = 0; col < box.cols; ++col) {
      values[col] = numbers[bytes[col]] * factors[(box.col + col) / block_cols];
    }
  }
}

// A column of the box is a row of the file, so a band of whole such rows is read at a time.
void WidenedWeights::read_mxfp4(const Quantized& tensor, const Box& box, const Tensor& out) {
  static const auto numbers = small_floats<2, 1>();
  constexpr int64_t band = 64;
  const int64_t outputs = tensor.codes.shape[1];
  const int64_t inputs = tensor.codes.shape[2] * mx_block;
  std::vector<uint8_t> bytes;
  std::vector<uint8_t> exponents;
  for (int64_t expert = box.row / inputs; expert * inputs < box.row + box.rows; ++expert) {
    const int64_t first = std::max(box.row - expert * inputs, int64_t{0});
    const int64_t end = std::min(box.row + box.rows - expert * inputs, inputs);
    for (int64_t col = 0; col < box.cols; col += band) {
      const int64_t count = std::min(band, box.cols - col);
      const int64_t start = (expert * outputs + box.col + col) * inputs;
      bytes.resize(count * inputs / 2);
      exponents.resize(count * inputs / mx_block);
      files_->read_bytes(tensor.codes.name, start / 2, bytes);
      files_->read_bytes(tensor.scales.name, start / mx_block, exponents);
      for (int64_t input = first; input < end; ++input) {
        float* values = out.as<float>() + (expert * inputs + input - box.row) * out.stride + col;
        for (int64_t output = 0; output < count; ++output) {
          const int64_t at = output * inputs + input;
          const int code = at % 2 == 0 ? bytes[at / 2] % 16 : bytes[at / 2] / 16;
          values[output] = std::ldexp(numbers[code], exponents[at / mx_block] - 127);
        }
      }
    }
  }
}

}  // namespace weft::hub
