#include <functional>
#include <limits>
#include <numeric>

#include "checkpoint/hdf5_handle.h"
#include "checkpoint/index.h"
#include "checkpoint/seal.h"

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

Handle create_dataset(hid_t file, const std::string& name, hid_t type, hid_t space,
                      hid_t properties) {
  // HDF5 could create the groups on the way, but would stamp them with the time.
  for (size_t end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1)) {
    const std::string group = name.substr(0, end);
    if (check(H5Lexists(file, group.c_str(), H5P_DEFAULT)) == 0) create_group(file, group);
  }
  return Handle(H5Dcreate2(file, name.c_str(), type, space, H5P_DEFAULT, properties, H5P_DEFAULT));
}

template <class Array>
void put_array(hid_t file, const std::string& name, hid_t type, const Array& values) {
  const Handle dataset = create_dataset(file, name, type, hdf5::dataspace({std::ssize(values)}),
                                        hdf5::timeless(H5P_DATASET_CREATE));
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

/// Selects in `space` the largest box that starts at element `first` in row-major order, is
/// unbroken in that order, and has at most `most` elements. Returns how many it has.
int64_t select_box(hid_t space, const std::vector<int64_t>& shape, int64_t first, int64_t most) {
  if (shape.empty()) return 1;
  std::vector<hsize_t> start(shape.size(), 0);
  std::vector<hsize_t> extent(shape.begin(), shape.end());
  int64_t slice = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  for (size_t axis = 0;; ++axis) {
    slice /= shape[axis];
    const int64_t position = first / slice;
    first %= slice;
    start[axis] = position;
    extent[axis] = 1;
    if (first != 0 || most < slice) continue;
    const int64_t slices = std::min(most / slice, shape[axis] - position);
    extent[axis] = slices;
    check(
        H5Sselect_hyperslab(space, H5S_SELECT_SET, start.data(), nullptr, extent.data(), nullptr));
    return slices * slice;
  }
}

/// A virtual dataset. It names the shards without a folder, so HDF5 looks next to the index.
void put_tensor(hid_t file, const StreamLayout& layout, size_t place) {
  const NamedTensor& tensor = layout.tensors()[place];
  const Range whole = layout.range_of(place);
  const Handle space = hdf5::dataspace(tensor.shape);
  const Handle properties = hdf5::timeless(H5P_DATASET_CREATE);
  // HDF5 reads a missing shard as this value, with no error. Zeros would look like weights.
  const float missing = std::numeric_limits<float>::quiet_NaN();
  check(H5Pset_fill_value(properties, H5T_IEEE_F32LE, &missing));
  layout.shards().split(whole, [&](int64_t shard, Range piece) {
    const Range held = layout.shards().part(shard);
    const Handle source = hdf5::dataspace({held.count});
    for (int64_t first = piece.first; first < piece.end();) {
      const int64_t count =
          select_box(space, tensor.shape, first - whole.first, piece.end() - first);
      select_box(source, {held.count}, first - held.first, count);
      check(H5Pset_virtual(properties, space, shard_name(shard).c_str(), shard_dataset, source));
      first += count;
    }
  });
  const Handle dataset =
      create_dataset(file, tensor.name, H5T_IEEE_F32LE, hdf5::dataspace(tensor.shape), properties);
  put_integer(dataset, "first_value", whole.first);
}

void put_storage(hid_t file, const Index& index) {
  const Handle storage = create_group(file, "storage");
  put_integer(storage, "shard_values", index.layout.shards().length);
  put_integer(storage, "block_values", index.layout.blocks().length);
  put_array(storage, "header_bytes", H5T_STD_I64LE, index.headers.bytes);
  put_array(storage, "header_crc32", H5T_STD_U32LE, index.headers.checksums);
  put_array(storage, "block_crc32", H5T_STD_U32LE, index.block_checksums);
}

}  // namespace

std::string encode_index(const Index& index) {
  hdf5::initialise();
  const Handle file = hdf5::create_in_memory();
  put_integer(file, "format_version", index.state.format_version);
  put_state(file, index.state);
  put_storage(file, index);
  create_group(file, "model");
  create_group(file, "optimizer");
  for (size_t place = 0; place < index.layout.tensors().size(); ++place) {
    put_tensor(file, index.layout, place);
  }
  return seal(hdf5::image_of(file), index.state.format_version);
}

}  // namespace weft::checkpoint
