#include "checkpoint/hdf5_handle.h"
#include "checkpoint/index.h"
#include "checkpoint/seal.h"
#include "checkpoint/tensor_views.h"

namespace weft::checkpoint {
namespace {

using hdf5::check;
using hdf5::Handle;

void put_attribute(hid_t object, const std::string& name, hid_t type, const void* value) {
  const Handle attribute(
      H5Acreate2(object, name.c_str(), type, hdf5::dataspace({}), H5P_DEFAULT, H5P_DEFAULT));
  check(H5Awrite(attribute, type, value));
}

void put_integer(hid_t object, const std::string& name, int64_t value) {
  put_attribute(object, name, H5T_STD_I64LE, &value);
}

Handle create_group(hid_t file, const std::string& name) {
  return Handle(
      H5Gcreate2(file, name.c_str(), H5P_DEFAULT, hdf5::timeless(H5P_GROUP_CREATE), H5P_DEFAULT));
}

void ensure_group(hid_t file, const std::string& name) {
  if (check(H5Lexists(file, name.c_str(), H5P_DEFAULT)) == 0) create_group(file, name);
}

template <class Array>
void put_array(hid_t file, const std::string& name, hid_t type, const Array& values) {
  // HDF5 could create the groups on the way, but would stamp them with the time.
  for (size_t end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1)) {
    ensure_group(file, name.substr(0, end));
  }
  const Handle dataset(H5Dcreate2(file, name.c_str(), type, hdf5::dataspace({std::ssize(values)}),
                                  H5P_DEFAULT, hdf5::timeless(H5P_DATASET_CREATE), H5P_DEFAULT));
  if (!values.empty()) check(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()));
}

void put_texts(hid_t file, const std::string& name,
               const std::map<std::string, std::string>& texts) {
  const Handle group = create_group(file, name);
  for (const auto& [key, value] : texts) {
    expect(value.find('\0') == std::string::npos, "a text without zero bytes");
    const char* text = value.c_str();
    put_attribute(group, key, hdf5::text_type(), &text);
  }
}

void put_state(hid_t file, const CheckpointState& state) {
  put_integer(file, "step", state.step);
  put_integer(file, "updates", state.updates);
  put_integer(file, "tokens", state.tokens);
  put_attribute(file, "loss_scale", H5T_IEEE_F64LE, &state.loss_scale);
  put_integer(file, "good_steps", state.good_steps);
  put_array(file, "config.json", H5T_STD_U8LE, state.config);
  put_array(file, "data_position.json", H5T_STD_U8LE, state.data_position);
  put_array(file, "deck.ini", H5T_STD_U8LE, state.deck);
  create_group(file, "files");
  for (const auto& [name, bytes] : state.side_files) {
    put_array(file, "files/" + name, H5T_STD_U8LE, bytes);
  }
  put_texts(file, "settings", state.settings);
  if (!state.records.empty()) put_texts(file, "records", state.records);
  if (!state.required.empty()) put_texts(file, "required", state.required);
}

/// Stores the tensors' names and shapes in two arrays, which are much faster to read than the
/// virtual datasets.
void put_tensor_table(hid_t storage, const StreamLayout& layout) {
  std::string names;
  std::vector<int64_t> shapes;
  for (const NamedTensor& tensor : layout.tensors()) {
    names.append(tensor.name).push_back('\0');
    shapes.push_back(std::ssize(tensor.shape));
    shapes.insert(shapes.end(), tensor.shape.begin(), tensor.shape.end());
  }
  put_array(storage, "tensor_names", H5T_STD_U8LE, names);
  put_array(storage, "tensor_shapes", H5T_STD_I64LE, shapes);
}

/// The links name no folder, so HDF5 looks for the shards next to the index.
void put_shard_links(hid_t file, const Partition& shards) {
  const Handle group = create_group(file, shard_links);
  for (int64_t shard = 0; shard < shards.count(); ++shard) {
    const std::string name = shard_name(shard);
    check(H5Lcreate_external(name.c_str(), "/", group, name.c_str(), H5P_DEFAULT, H5P_DEFAULT));
  }
}

void put_storage(hid_t file, const Index& index) {
  const Handle storage = create_group(file, "storage");
  put_integer(storage, "shard_values", index.layout.shards().length);
  put_integer(storage, "block_values", index.layout.blocks().length);
  put_array(storage, "header_bytes", H5T_STD_I64LE, index.headers.bytes);
  put_array(storage, "header_crc32", H5T_STD_U32LE, index.headers.checksums);
  put_array(storage, "block_crc32", H5T_STD_U32LE, index.block_checksums);
  put_tensor_table(storage, index.layout);
}

}  // namespace

std::string encode_index(const Index& index) {
  const auto lock = hdf5::lock_library();
  const Handle file = hdf5::open_in_memory(encode_tensor_views(index.layout), /*writable=*/true);
  // These bounds allow any number of attributes, and any reader from HDF5 1.10 on.
  check(H5Fset_libver_bounds(file, H5F_LIBVER_V18, H5F_LIBVER_V110));
  put_integer(file, "format_version", index.state.format_version);
  put_state(file, index.state);
  put_storage(file, index);
  put_shard_links(file, index.layout.shards());
  for (const char* group : {"model", "optimizer"}) ensure_group(file, group);
  return seal(hdf5::image_of(file), index.state.format_version);
}

}  // namespace weft::checkpoint
