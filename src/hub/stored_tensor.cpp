#include "hub/stored_tensor.h"

#include <algorithm>

#include "base/units.h"

namespace weft::hub {

const StoredType& stored_type(DType dtype) {
  const auto* found = std::ranges::find(stored_types, std::optional(dtype), &StoredType::real);
  expect(found != stored_types.end(), "a floating-point type");
  return *found;
}

void check_limits(const NamedTensor& tensor, const std::filesystem::path& file) {
  const auto printable = [](char letter) { return letter >= ' ' && letter <= '~'; };
  if (std::ssize(tensor.name) > max_name_bytes || !std::ranges::all_of(tensor.name, printable)) {
    refuse_broken(file, fmt::format("the name {} is not printable ASCII of at most {} bytes",
                                    shown(tensor.name), max_name_bytes));
  }
  if (std::ssize(tensor.shape) > max_dimensions) {
    refuse_broken(file, fmt::format("{} has more than {} dimensions", tensor.name, max_dimensions));
  }
  int64_t room = max_elements;
  for (const int64_t extent : tensor.shape) {
    if (extent < 0 || extent > room) refuse_broken(file, tensor.name + " has an impossible shape");
    room /= std::max<int64_t>(extent, 1);
  }
}

void check_header_size(int64_t bytes, const std::string& part, const std::filesystem::path& file) {
  if (bytes <= max_header_bytes) return;
  refuse("{} has {} of {}; weft reads at most {}. Save the model in more shards.", file.string(),
         part, format_bytes(bytes), format_bytes(max_header_bytes));
}

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::string read_bytes(const File& file, int64_t offset, int64_t count) {
  if (count > file.size() - offset) refuse_broken(file.path(), "it is cut off");
  std::string bytes(count, '\0');
  file.read_at(offset, bytes.data(), count);
  return bytes;
}

int64_t read_int64(const File& file, int64_t offset) {
  if (file.size() - offset < 8) refuse_broken(file.path(), "it is cut off");
  return file.read_at<int64_t>(offset);
}

void refuse_broken(const std::filesystem::path& file, const std::string& reason) {
  refuse("{} is damaged: {}. Copy or download it again.", file.string(), reason);
}

std::string shown(std::string_view text) {
  constexpr size_t longest = 120;
  std::string result = "'";
  for (const char letter : text.substr(0, longest)) {
    const auto code = static_cast<unsigned char>(letter);
    result += code >= ' ' && code <= '~' ? std::string(1, letter) : fmt::format("\\x{:02x}", code);
  }
  return result + (text.size() > longest ? "...'" : "'");
}

}  // namespace weft::hub
