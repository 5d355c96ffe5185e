#include "hub/stored_weights.h"

#include <algorithm>

#include "hub/tensor_matching.h"
#include "hub/weight_formats.h"
#include "kernels/convert.h"

namespace weft::hub {
namespace {

constexpr int64_t buffer_bytes = int64_t{1} << 20;

/// Views `count` elements that lie `stride` apart.
Tensor spaced(void* data, DType dtype, int64_t count, int64_t stride, bool as_row) {
  return as_row ? Tensor::over(data, dtype, 1, count) : Tensor{data, dtype, count, 1, stride};
}

void convert_to_fp32(const Tensor& from, const Tensor& to) {
  if (from.dtype != DType::fp64) return host::convert(from, to);
  for (int64_t row = 0; row < from.rows; ++row) {
    std::copy_n(from.as<double>() + row * from.stride, from.cols, to.as<float>() + row * to.stride);
  }
}

/// Returns the element offset of a row, with all dimensions but the last flattened into rows.
int64_t row_start(const StoredTensor& stored, int64_t row) {
  int64_t start = 0;
  for (int64_t axis = std::ssize(stored.strides) - 2; axis >= 0; --axis) {
    start += row % stored.tensor.shape[axis] * stored.strides[axis];
    row /= stored.tensor.shape[axis];
  }
  return start;
}

}  // namespace

std::vector<std::string> StoredWeights::add_file(const std::filesystem::path& file,
                                                 WeightFormat format) {
  const File input(file);
  files_.push_back(file);
  std::vector<std::string> names;
  for (const StoredTensor& stored :
       format == WeightFormat::torch ? list_torch_file(input) : list_safetensors(input)) {
    const std::string& name = names.emplace_back(stored.tensor.name);
    if (is_derived_buffer(name)) continue;
    if (!stored.type.real) {
      non_weights_.push_back(stored.tensor);
      if (format == WeightFormat::safetensors) byte_entries_[name] = {stored, files_.size() - 1};
      continue;
    }
    if (!is_always_fp32(stored.tensor)) dtype_ = common_type(dtype_, *stored.type.real);
    const auto [entry, added] = entries_.try_emplace(name, Entry{stored, files_.size() - 1});
    if (!added) {
      refuse("{} is stored twice, in {} and in {}.", name, files_[entry->second.file].string(),
             file.string());
    }
  }
  return names;
}

std::vector<NamedTensor> StoredWeights::tensors() const {
  std::vector<NamedTensor> tensors;
  tensors.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) tensors.push_back(entry.stored.tensor);
  return tensors;
}

void StoredWeights::read(const std::string& name, const Box& box, const Tensor& out) {
  const auto found = entries_.find(name);
  expect(found != entries_.end(), "a tensor that the files hold");
  const Entry& entry = found->second;
  const StoredTensor& stored = entry.stored;
  expect(box.row >= 0 && box.col >= 0 && box.row + box.rows <= stored.tensor.rows() &&
             box.col + box.cols <= stored.tensor.cols(),
         "a box inside the tensor");
  expect(out.dtype == DType::fp32 && out.rows == box.rows && out.cols == box.cols,
         "fp32 memory in the shape of the box");
  if (box.size() == 0) return;
  open(entry);
  if (stored.zip_entry && !zip_) zip_.emplace(*plain_);
  if (zip_ && box.row == 0 && box.col == 0 &&
      !verified_.contains({entry.file, *stored.zip_entry})) {
    zip_->verify(*stored.zip_entry, name);
    verified_.emplace(entry.file, *stored.zip_entry);
  }

  auto* values = out.as<float>();
  const int64_t step = stored.strides.empty() ? 1 : stored.strides.back();
  const auto start = [&](int64_t row, int64_t col) {
    return row_start(stored, box.row + row) + (box.col + col) * step;
  };
  if (box.cols == stored.tensor.cols() && out.contiguous() &&
      stored.strides == dense_strides(stored.tensor.shape)) {
    read_run(stored, {start(0, 0), box.size(), 1, values, 1});
  } else if (stored.strides.size() == 2 && stored.strides[0] < step) {
    // The tensor is a transposed view, so its columns are contiguous.
    for (int64_t col = 0; col < box.cols; ++col) {
      read_run(stored, {start(0, col), box.rows, stored.strides[0], values + col, out.stride});
    }
  } else {
    for (int64_t row = 0; row < box.rows; ++row) {
      read_run(stored, {start(row, 0), box.cols, step, values + row * out.stride, 1});
    }
  }
}

bool StoredWeights::has_bytes(const std::string& name, std::string_view type) const {
  const auto found = byte_entries_.find(name);
  return found != byte_entries_.end() && found->second.stored.type.safetensors_name == type;
}

void StoredWeights::read_bytes(const std::string& name, int64_t first, std::span<uint8_t> out) {
  const Entry& entry = byte_entries_.at(name);
  expect(first >= 0 && first + std::ssize(out) <= entry.stored.tensor.size(),
         "bytes inside the tensor");
  open(entry);
  plain_->read_at(entry.stored.offset + first, out.data(), std::ssize(out));
}

void StoredWeights::open(const Entry& entry) {
  const std::filesystem::path& file = files_[entry.file];
  if (plain_ && plain_->path() == file) return;
  zip_.reset();
  plain_.emplace(file);
}

void StoredWeights::read_run(const StoredTensor& stored, Run run) {
  const StoredType& type = stored.type;
  const int64_t most = divide_up(buffer_bytes / type.bytes, std::max<int64_t>(run.stride, 1));
  buffer_.resize(buffer_bytes);
  for (int64_t done = 0; done < run.count; done += most) {
    const int64_t count = std::min(most, run.count - done);
    const int64_t span = (count - 1) * run.stride + 1;
    const int64_t offset = stored.offset + (run.first + done * run.stride) * type.bytes;
    zip_ ? zip_->read(*stored.zip_entry, offset, std::span(buffer_).first(span * type.bytes))
         : plain_->read_at(offset, buffer_.data(), span * type.bytes);
    const bool dense = run.stride == 1 && run.out_stride == 1;
    convert_to_fp32(
        spaced(buffer_.data(), *type.real, count, run.stride, dense),
        spaced(run.out + done * run.out_stride, DType::fp32, count, run.out_stride, dense));
  }
}

}  // namespace weft::hub
