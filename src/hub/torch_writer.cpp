#include <optional>

#include "hub/pickle.h"
#include "hub/weight_formats.h"
#include "hub/zip_writer.h"

namespace weft::hub {
namespace {

class Pickler {
 public:
  Pickler& put(Opcode opcode, std::string_view argument = {}) {
    bytes_ += static_cast<char>(opcode);
    bytes_ += argument;
    return *this;
  }

  Pickler& text(std::string_view value) {
    const auto size = static_cast<uint32_t>(value.size());
    put(Opcode::unicode, bytes_of(&size));
    bytes_ += value;
    return *this;
  }

  Pickler& global(std::string_view module, std::string_view name) {
    return put(Opcode::global, fmt::format("{}\n{}\n", module, name));
  }

  Pickler& integer(int64_t value) {
    if (std::in_range<int32_t>(value)) return put(Opcode::int32, bytes_of(&value).substr(0, 4));
    return put(Opcode::long1, "\x08" + std::string(bytes_of(&value)));
  }

  Pickler& integers(const std::vector<int64_t>& values) {
    put(Opcode::mark);
    for (const int64_t value : values) integer(value);
    return put(Opcode::tuple);
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

void pickle_tensor(Pickler& out, const NamedTensor& tensor, DType dtype, size_t key) {
  out.global("torch._utils", "_rebuild_tensor_v2").put(Opcode::mark);
  out.put(Opcode::mark).text("storage").global("torch", stored_type(dtype).torch_storage);
  out.text(std::to_string(key)).text("cpu").integer(tensor.size());
  out.put(Opcode::tuple).put(Opcode::persistent_id);
  out.integer(0).integers(tensor.shape).integers(dense_strides(tensor.shape));
  out.put(Opcode::new_false);  // requires_grad
  out.global("collections", "OrderedDict").put(Opcode::empty_tuple).put(Opcode::reduce);  // hooks
  out.put(Opcode::tuple).put(Opcode::reduce);
}

}  // namespace

std::string state_dict_pickle(const std::vector<NamedTensor>& tensors, DType dtype) {
  Pickler out;
  out.put(Opcode::protocol, "\x02").put(Opcode::empty_dict).put(Opcode::mark);
  for (size_t key = 0; key < tensors.size(); ++key) {
    pickle_tensor(out.text(tensors[key].name), tensors[key], written_type(tensors[key], dtype),
                  key);
  }
  return out.put(Opcode::set_items).put(Opcode::stop).take();
}

void write_torch_file(const std::filesystem::path& path, const Shard& shard) {
  std::vector<ZipEntry> entries = {
      ZipEntry::of("archive/data.pkl", state_dict_pickle(shard.tensors, shard.dtype)),
      ZipEntry::of("archive/byteorder", "little"), ZipEntry::of("archive/version", "3\n")};
  // Entries are written in order, so they can share one reader and its buffers.
  std::optional<BandReader> band;
  for (size_t key = 0; key < shard.tensors.size(); ++key) {
    const DType dtype = written_type(shard.tensors[key], shard.dtype);
    const auto next = [&shard, &band, key, dtype](int64_t written) {
      if (written == 0) band.emplace(*shard.source, shard.tensors[key]);
      return band->next() ? band->bytes(dtype) : std::string_view();
    };
    entries.push_back({.name = fmt::format("archive/data/{}", key),
                       .size = shard.tensors[key].size() * size_of(dtype),
                       .next = next});
  }
  write_zip(path, entries);
}

}  // namespace weft::hub
