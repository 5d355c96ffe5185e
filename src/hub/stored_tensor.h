// Where a tensor lies in a weight file, and the checks that the readers of both formats make.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string_view>

#include "io/file.h"
#include "memory/named_tensor.h"

namespace weft::hub {

inline constexpr int64_t max_header_bytes = int64_t{16} << 20;
inline constexpr int64_t max_dimensions = 8;
inline constexpr int64_t max_elements = int64_t{1} << 48;
inline constexpr int64_t max_name_bytes = 1024;

struct StoredType {
  std::string_view safetensors_name;
  std::string_view torch_storage;  ///< Empty if torch has no storage class for it.
  int64_t bytes = 0;
  std::optional<DType> real;  ///< Set for the types that weights may have.
};

inline constexpr std::array<StoredType, 15> stored_types = {{
    {"F32", "FloatStorage", 4, DType::fp32},
    {"BF16", "BFloat16Storage", 2, DType::bf16},
    {"F16", "HalfStorage", 2, DType::fp16},
    {"F64", "DoubleStorage", 8, DType::fp64},
    {"I64", "LongStorage", 8},
    {"I32", "IntStorage", 4},
    {"I16", "ShortStorage", 2},
    {"I8", "CharStorage", 1},
    {"U8", "ByteStorage", 1},
    {"BOOL", "BoolStorage", 1},
    {"U16", "", 2},
    {"U32", "", 4},
    {"U64", "", 8},
    {"F8_E4M3", "", 1},
    {"F8_E5M2", "", 1},
}};

const StoredType& stored_type(DType dtype);

/// Returns the narrowest of bf16, fp16 and fp32 that covers both types. bf16 with fp16 gives fp32.
inline DType common_type(std::optional<DType> a, DType b) {
  return a.value_or(b) == b && size_of(b) == 2 ? b : DType::fp32;
}

/// A balancing bias is fp32 in files of any type, because its small differences choose the experts.
inline bool is_always_fp32(const NamedTensor& tensor) {
  return tensor.name.ends_with(".e_score_correction_bias");
}
inline DType written_type(const NamedTensor& tensor, DType of_file) {
  return is_always_fp32(tensor) ? DType::fp32 : of_file;
}

struct StoredTensor {
  NamedTensor tensor;
  StoredType type;
  std::vector<int64_t> strides;  ///< In elements.
  std::optional<int64_t> zip_entry;
  int64_t offset = 0;  ///< In bytes, from the start of the zip entry or else of the file.
};

/// Refuses a name or a shape beyond the limits above, so that its size can be computed.
void check_limits(const NamedTensor& tensor, const std::filesystem::path& file);

/// Refuses a header, a zip directory or a pickle above `max_header_bytes`. `part` names it.
void check_header_size(int64_t bytes, const std::string& part, const std::filesystem::path& file);

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape);

/// Weight files may be damaged or hostile. These two refuse a file that ends too early.
std::string read_bytes(const File& file, int64_t offset, int64_t count);
int64_t read_int64(const File& file, int64_t offset);

/// Refuses `file` as damaged.
[[noreturn]] void refuse_broken(const std::filesystem::path& file, const std::string& reason);

/// Prepares text from a file for a message: shortened, quoted, with control characters escaped.
std::string shown(std::string_view text);

}  // namespace weft::hub
