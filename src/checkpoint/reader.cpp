#include "checkpoint/reader.h"

#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <map>
#include <optional>
#include <thread>

#include "base/hash.h"
#include "checkpoint/checksum.h"
#include "checkpoint/folders.h"
#include "checkpoint/index.h"
#include "checkpoint/linked_files.h"
#include "io/shared_storage.h"

namespace weft {

using namespace checkpoint;

namespace {

namespace fs = std::filesystem;

class CheckpointGone : public Error {
 public:
  explicit CheckpointGone(const fs::path& folder)
      : Error(ExitCode::lost, fmt::format("{} was removed, or this node cannot see it. Run the "
                                          "same command again.",
                                          folder.string())) {}
};

/// Opens a file of a checkpoint, so that its reads come from the file system.
File open_uncached(const fs::path& path) {
  try {
    File file(path);
    drop_cached_pages(file);
    return file;
  } catch (const FileError& error) {
    const int number = error.number();
    const bool is_missing = (number == ENOENT || number == ENOTDIR) && !path_exists(path);
    if (is_missing || number == EISDIR || number == ESPIPE) throw DamagedCheckpoint(error.what());
    throw;
  }
}

/// Whether the process is at fault and not the file system, so that another try cannot help.
bool is_refusal(const FileError& error) {
  const int number = error.number();
  return number == EMFILE || (error.code() == ExitCode::bad_input && number == EACCES);
}

size_t most_open_shards() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::max<size_t>(limit.rlim_cur / 4, 1);
}

class Subset final : public TensorSource {
 public:
  Subset(std::shared_ptr<TensorSource> source, std::string prefix)
      : source_(std::move(source)), prefix_(std::move(prefix)) {
    for (const NamedTensor& tensor : source_->tensors()) {
      if (!tensor.name.starts_with(prefix_)) continue;
      tensors_.push_back({tensor.name.substr(prefix_.size()), tensor.shape});
    }
  }

  std::vector<NamedTensor> tensors() const override { return tensors_; }
  DType type_of(const std::string& name) const override { return source_->type_of(prefix_ + name); }

  void read(const std::string& name, const Box& box, const Tensor& out) override {
    source_->read(prefix_ + name, box, out);
  }

 private:
  std::shared_ptr<TensorSource> source_;
  std::string prefix_;
  std::vector<NamedTensor> tensors_;
};

}  // namespace

struct Checkpoint::Contents {
  fs::path folder;
  std::optional<File> index_file;  ///< Its shared lock tells a running job not to prune the folder.
  Index index;
  int64_t file_bytes = 0;
  /// The shards stay open, because most file systems keep an open file readable after its removal.
  std::map<int64_t, File> shards;
  size_t most_shards = most_open_shards();
  std::vector<bool> verified;  ///< One flag for each checksum block.
  std::vector<float> block_values;
  int64_t buffered_block = -1;
  std::map<std::string, LinkedFileReader> linked;
  /// The frozen tensors by their names in the checkpoint, each with its file.
  std::map<std::string, std::pair<hub::StoredTensor, LinkedFileReader*>> frozen;

  /// Every read goes through here. A fault counts as damage only if two consecutive reads from the
  /// file system show it in the same way. Any other fault is retried, and ends as ExitCode::lost if
  /// it lasts.
  template <class Read>
  void with_retries(Read read) {
    constexpr int attempts = 4;
    std::string damage_before;
    for (int attempt = 0;; ++attempt) {
      std::string fault;
      bool is_damage = false;
      try {
        return read();
      } catch (const DamagedCheckpoint& error) {
        fault = error.what();
        is_damage = true;
      } catch (const FileError& error) {
        if (is_refusal(error)) throw;
        fault = error.what();
      }
      refresh_names(folder);
      const bool is_proven = is_damage && fault == damage_before;
      if (is_proven || attempt + 1 == attempts) {
        if (!path_exists(folder)) throw CheckpointGone(folder);
        if (is_proven) throw DamagedCheckpoint(fault);
        report_lost("{}. Run the same command again when the file system reads reliably.", fault);
      }
      damage_before = is_damage ? fault : "";
      std::this_thread::sleep_for(std::chrono::milliseconds(300) * attempt);
      for (const auto& [shard, file] : shards) drop_cached_pages(file);
      for (const auto& [name, reader] : linked) drop_cached_pages(reader.file());
    }
  }

  std::string path_of(int64_t shard) const { return folder / shard_name(shard); }

  const File& file_of(int64_t shard) {
    if (const auto open = shards.find(shard); open != shards.end()) return open->second;
    if (shards.size() == most_shards) shards.erase(std::prev(shards.end()));
    return shards.emplace(shard, open_uncached(path_of(shard))).first->second;
  }

  void open() {
    shards.clear();
    index_file.emplace(open_uncached(folder / index_name));
    // A job holds the exclusive lock only while it renames a folder that it is about to remove.
    for (int tries = 0; tries < 100 && !try_lock(*index_file, LockKind::shared); ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    refresh_names(folder);
    index = read_index(*index_file);
    file_bytes = index_file->size();
    for (int64_t shard = 0; shard < index.layout.shards().count(); ++shard) check_shard(shard);
    verified.assign(index.block_checksums.size(), false);
    open_linked_files();
  }

  void open_linked_files() {
    frozen.clear();
    linked.clear();
    for (const LinkedFile& file : linked_files_of(index.state)) {
      LinkedFileReader& reader =
          linked.try_emplace(file.name, open_uncached(folder / file.name), file).first->second;
      file_bytes += file.bytes;
      if (!is_frozen_file_name(file.name)) continue;
      for (const hub::StoredTensor& stored : reader.list_tensors()) {
        frozen[weights_prefix + stored.tensor.name] = {stored, &reader};
      }
    }
  }

  void check_shard(int64_t shard) {
    const File& file = file_of(shard);
    const int64_t header = index.headers.bytes[shard];
    const int64_t bytes = header + index.layout.shards().part(shard).count * value_bytes;
    if (file.size() != bytes) {
      throw DamagedCheckpoint(
          fmt::format("{} has {} bytes and should have {}", path_of(shard), file.size(), bytes));
    }
    std::string text(header, '\0');
    file.read_at(0, text.data(), header);
    if (const uint32_t found = checksum(text); found != index.headers.checksums[shard]) {
      throw_mismatch(path_of(shard), " in the header", found);
    }
    file_bytes += bytes;
  }

  void read_unverified(Range range, float* out) {
    index.layout.shards().split(range, [&](int64_t shard, Range part) {
      const int64_t offset = index.byte_offset(shard, part.first);
      file_of(shard).read_at(offset, out + (part.first - range.first), part.count * value_bytes);
    });
  }

  void load_block(int64_t block) {
    const Range range = index.layout.blocks().part(block);
    buffered_block = -1;
    block_values.resize(range.count);
    with_retries([&] {
      read_unverified(range, block_values.data());
      const uint32_t found = checksum(bytes_of(block_values.data(), range.count));
      if (found == index.block_checksums[block]) return;
      const std::string& from = index.layout.tensor_at(range.first).name;
      const std::string& to = index.layout.tensor_at(range.end() - 1).name;
      throw_mismatch(path_of(range.first / index.layout.shards().length),
                     from == to ? " in " + from : fmt::format(" between {} and {}", from, to),
                     found);
    });
    buffered_block = block;
    verified[block] = true;
  }

  void read(Range range, float* out) {
    index.layout.blocks().split(range, [&](int64_t block, Range part) {
      float* values = out + (part.first - range.first);
      if (!verified[block]) load_block(block);
      if (block != buffered_block) return with_retries([&] { read_unverified(part, values); });
      std::copy_n(&block_values[part.first - index.layout.blocks().part(block).first], part.count,
                  values);
    });
  }
};

Checkpoint::Checkpoint(fs::path folder) : contents_(std::make_unique<Contents>()) {
  contents_->folder = std::move(folder);
  refresh_names(contents_->folder);
  contents_->with_retries([&] { contents_->open(); });
}

Checkpoint::~Checkpoint() = default;

const fs::path& Checkpoint::folder() const { return contents_->folder; }
const CheckpointState& Checkpoint::state() const { return contents_->index.state; }
int64_t Checkpoint::shard_count() const { return contents_->index.layout.shards().count(); }
int64_t Checkpoint::file_bytes() const { return contents_->file_bytes; }

std::vector<NamedTensor> Checkpoint::tensors() const {
  std::vector<NamedTensor> tensors;
  tensors.reserve(contents_->frozen.size());
  for (const auto& [name, entry] : contents_->frozen) {
    tensors.push_back({name, entry.first.tensor.shape});
  }
  std::ranges::copy(contents_->index.layout.tensors(), std::back_inserter(tensors));
  return tensors;
}

std::set<std::string> Checkpoint::frozen_names() const {
  std::set<std::string> names;
  for (const auto& [name, entry] : contents_->frozen) names.insert(entry.first.tensor.name);
  return names;
}

DType Checkpoint::type_of(const std::string& name) const {
  const auto found = contents_->frozen.find(name);
  return found == contents_->frozen.end() ? DType::fp32 : found->second.first.type.real.value();
}

std::string Checkpoint::read_linked_file(const std::string& name) {
  const auto found = contents_->linked.find(name);
  if (found == contents_->linked.end()) return {};
  std::string bytes(found->second.file().size(), '\0');
  contents_->with_retries([&] { found->second.read(0, bytes.data(), std::ssize(bytes)); });
  return bytes;
}

std::string Checkpoint::fingerprint() const {
  Digest digest;
  digest.add(state().step);
  for (const uint32_t block : contents_->index.block_checksums) digest.add(block);
  if (const auto files = state().records.find(linked_files_key); files != state().records.end()) {
    digest.add(files->second);
  }
  return digest.text();
}

void Checkpoint::read(const std::string& name, const Box& box, const Tensor& out) {
  expect(out.dtype == DType::fp32, "a checkpoint to be read as fp32");
  if (const auto found = contents_->frozen.find(name); found != contents_->frozen.end()) {
    return contents_->with_retries(
        [&] { found->second.second->read(found->second.first, box, out); });
  }
  const StreamLayout& layout = contents_->index.layout;
  const StreamBox place = layout.place_of(layout.find(name, box, out), box);
  const int64_t rows_at_once = place.cols == place.stride && out.contiguous() ? place.rows : 1;
  for (int64_t row = 0; row < place.rows && place.cols > 0; row += rows_at_once) {
    contents_->read({place.first + row * place.stride, rows_at_once * place.cols},
                    out.as<float>() + row * out.stride);
  }
}

void Checkpoint::verify(int part, int parts) {
  const int64_t blocks = contents_->index.layout.blocks().count();
  for (int64_t block = blocks * part / parts; block < blocks * (part + 1) / parts; ++block) {
    if (!contents_->verified[block]) contents_->load_block(block);
  }
  int64_t turn = 0;
  for (auto& entry : contents_->linked) {
    for (int64_t block = 0; block < entry.second.blocks(); ++block) {
      if (turn++ % parts == part) contents_->with_retries([&] { entry.second.verify(block); });
    }
  }
}

void Checkpoint::trust() {
  contents_->verified.assign(contents_->verified.size(), true);
  for (auto& [name, reader] : contents_->linked) reader.trust();
}

std::shared_ptr<Checkpoint> open_checkpoint(const fs::path& path) {
  std::optional<fs::path> folder = locate_checkpoint(path);
  while (folder) {
    try {
      return std::make_shared<Checkpoint>(*folder);
    } catch (const CheckpointGone&) {
      const std::optional<fs::path> gone = std::exchange(folder, locate_checkpoint(path));
      if (!folder || folder == gone) throw;
    }
  }
  return nullptr;
}

std::unique_ptr<TensorSource> tensors_under(std::shared_ptr<TensorSource> source,
                                            std::string prefix) {
  return std::make_unique<Subset>(std::move(source), std::move(prefix));
}

}  // namespace weft
