// On a full disk, parallel HDF5 loses collective writes without an error, or hangs. So it only
// ever overwrites a header that rank 0 has just written and reserved, and never writes values.
#include "checkpoint/shard_files.h"

#include <algorithm>
#include <optional>

#include "checkpoint/checksum.h"
#include "checkpoint/extents.h"
#include "checkpoint/hdf5_handle.h"
#include "io/file.h"
#include "io/shared_storage.h"
#include "parallel/requests.h"

namespace weft::checkpoint {
namespace {

namespace fs = std::filesystem;
using hdf5::check;
using hdf5::Handle;

constexpr int64_t alignment = 64;
// HDF5 allocates this much metadata at once, so that none of it comes after the values.
constexpr int64_t metadata_bytes = 1024;
// The most Lustre targets that one shard is striped over. A large checkpoint has many shards, and
// so reaches more targets.
constexpr int64_t most_targets = 64;
// Open MPI 4 copies a file's name, and a suffix, into 256 bytes.
constexpr size_t longest_mpi_path = 200;

/// Open MPI guards a file with a machine-wide semaphore named after it, which a killed job can
/// leave locked. So MPI sees each shard under a name that is never used again.
std::string draft_name(const fs::path& folder, int64_t shard) {
  return fmt::format("{}-{}", folder.filename().string(), shard_name(shard));
}

/// Returns a path that MPI-IO accepts. It must be short and have no colon, because MPI-IO reads
/// the text before a colon as the type of the file system.
fs::path path_for_mpi(const fs::path& folder, const File& open_folder, const std::string& name) {
  std::string path = folder / name;
  if (path.size() <= longest_mpi_path && path.find(':') == std::string::npos) return path;
  return fmt::format("/proc/self/fd/{}/{}", open_folder.descriptor(), name);
}

/// Creates the shards as empty HDF5 files and reserves their space. HDF5 later opens them instead
/// of creating them, because H5Fcreate would release that space.
void reserve_shards(const fs::path& folder, const Partition& shards) {
  create_folder(folder);
  const int64_t stripes = divide_up(shards.length * value_bytes, largest_extent_bytes);
  stripe_new_files(folder, largest_extent_bytes, std::min(stripes, most_targets));
  std::string header = hdf5::image_of(hdf5::create_in_memory());
  header.resize(shard_header_room);
  for (int64_t shard = 0; shard < shards.count(); ++shard) {
    File file(folder / draft_name(folder, shard), File::Mode::create);
    file.write(0, header);
    file.reserve(shard_header_room + shards.part(shard).count * value_bytes);
  }
}

Handle shard_access() {
  Handle access(H5Pcreate(H5P_FILE_ACCESS));
  check(H5Pset_file_locking(access, false, true));  // Some cluster file systems have no locks.
  check(H5Pset_alignment(access, 1, alignment));
  check(H5Pset_meta_block_size(access, metadata_bytes));
  check(H5Pset_small_data_block_size(access, 0));
  return access;
}

Handle shared_access(World& world) {
  Handle access = shard_access();
  // Open MPI's MPI-IO needs a session folder, which processes without a launcher all share and the
  // first to end removes.
  if (world.size() == 1) return access;
  check(H5Pset_fapl_mpio(access, mpi_communicator(world), MPI_INFO_NULL));
  check(H5Pset_all_coll_metadata_ops(access, true));
  H5AC_cache_config_t cache{.version = H5AC__CURR_CACHE_CONFIG_VERSION};
  check(H5Pget_mdc_config(access, &cache));
  cache.metadata_write_strategy = H5AC_METADATA_WRITE_STRATEGY__PROCESS_0_ONLY;
  check(H5Pset_mdc_config(access, &cache));
  return access;
}

/// Collective. Creates the shard's dataset, and returns the file offset of its values.
int64_t lay_out(const fs::path& path, hid_t access, int64_t values) {
  const Handle properties = hdf5::timeless(H5P_DATASET_CREATE);
  check(H5Pset_layout(properties, H5D_CONTIGUOUS));
  check(H5Pset_alloc_time(properties, H5D_ALLOC_TIME_EARLY));
  check(H5Pset_fill_time(properties, H5D_FILL_TIME_NEVER));
  Handle file(H5Fopen(path.c_str(), H5F_ACC_RDWR, access));
  Handle dataset(H5Dcreate2(file, shard_dataset, H5T_IEEE_F32LE, hdf5::dataspace({values}),
                            H5P_DEFAULT, properties, H5P_DEFAULT));
  const haddr_t offset = H5Dget_offset(dataset);
  dataset.close();
  file.close();
  expect(offset <= haddr_t{shard_header_room}, "HDF5 to keep a shard's header small");
  return static_cast<int64_t>(offset);
}

std::vector<int64_t> lay_out_all(World& world, const fs::path& folder, const File& open_folder,
                                 const Partition& shards) {
  std::vector<int64_t> offsets;
  std::optional<Error> failure;
  // This runs outside agree(), which would pause the timeout that ends a hang in HDF5.
  try {
    const Handle access = shared_access(world);
    for (int64_t shard = 0; shard < shards.count(); ++shard) {
      const fs::path path = path_for_mpi(folder, open_folder, draft_name(folder, shard));
      offsets.push_back(lay_out(path, access, shards.part(shard).count));
    }
  } catch (const Error& error) {
    failure = error;
  }
  world.agree([&] {
    if (failure) fail("cannot lay out the shards in {}: {}", folder.string(), failure->what());
  });
  return offsets;
}

/// Renames a shard from its draft name, and returns the checksum of its header.
uint32_t finish_header(const fs::path& folder, int64_t shard, int64_t header, int64_t values) {
  const fs::path path = folder / shard_name(shard);
  rename_path(folder / draft_name(folder, shard), path);
  const File file(path, File::Mode::read);
  expect(file.size() == header + values * value_bytes, "a shard to end with its values");
  return checksum(file.read_up_to(header));
}

}  // namespace

ShardHeaders create_shards(World& world, const fs::path& folder, const Partition& shards) {
  const auto lock = hdf5::lock_library();
  world.agree([&] {
    if (world.rank() == 0) reserve_shards(folder, shards);
  });
  std::optional<File> open_folder;
  world.agree([&] {
    refresh_names(folder);
    if (!path_exists(folder)) {
      fail("{} is not visible from this node. Put run.dir on a file system that all nodes share.",
           folder.parent_path().string());
    }
    open_folder.emplace(folder, File::Mode::folder);
  });
  ShardHeaders headers{.bytes = lay_out_all(world, folder, *open_folder, shards)};
  world.agree([&] {
    for (int64_t shard = 0; shard < shards.count() && world.rank() == 0; ++shard) {
      headers.checksums.push_back(
          finish_header(folder, shard, headers.bytes[shard], shards.part(shard).count));
    }
  });
  return headers;
}

ShardHeaders create_shards_alone(const fs::path& folder, const Partition& shards) {
  const auto lock = hdf5::lock_library();
  reserve_shards(folder, shards);
  const Handle access = shard_access();
  ShardHeaders headers;
  for (int64_t shard = 0; shard < shards.count(); ++shard) {
    const int64_t values = shards.part(shard).count;
    headers.bytes.push_back(lay_out(folder / draft_name(folder, shard), access, values));
    headers.checksums.push_back(finish_header(folder, shard, headers.bytes.back(), values));
  }
  return headers;
}

}  // namespace weft::checkpoint
