#include "checkpoint/reader.h"

#include <cerrno>
#include <optional>

#include "checkpoint/checksum.h"
#include "checkpoint/index.h"
#include "io/file.h"

namespace weft {

using namespace checkpoint;

namespace {

/// Missing bytes are damage. A lack of permission or descriptors is not, and must
/// not make a resume pass over a sound checkpoint.
template <class Work>
void reporting_damage(Work work) {
  try {
    work();
  } catch (const FileError& error) {
    const int number = error.number();
    const bool is_no_file = number == EISDIR || number == ENOTDIR || number == ESPIPE;
    if (number != ENOENT && number != ENODATA && !is_no_file) throw;
    throw DamagedCheckpoint(error.what());
  }
}

class Subset final : public TensorSource {
 public:
  Subset(std::shared_ptr<TensorSource> source, std::string prefix)
      : source_(std::move(source)), prefix_(std::move(prefix)) {}

  std::vector<NamedTensor> tensors() const override {
    std::vector<NamedTensor> subset;
    for (const NamedTensor& tensor : source_->tensors()) {
      if (!tensor.name.starts_with(prefix_)) continue;
      subset.push_back({tensor.name.substr(prefix_.size()), tensor.shape});
    }
    return subset;
  }

  void read(const std::string& name, const Box& box, const Tensor& out) override {
    source_->read(prefix_ + name, box, out);
  }

 private:
  std::shared_ptr<TensorSource> source_;
  std::string prefix_;
};

}  // namespace

struct Checkpoint::Contents {
  std::filesystem::path folder;
  Index index;
  int64_t file_bytes = 0;
  std::vector<bool> verified;  ///< By block.
  std::vector<float> block_buffer;
  std::optional<File> open_file;
  int64_t open_shard = 0;

  std::string path_of(int64_t shard) const { return folder / shard_name(shard); }

  const File& file_of(int64_t shard) {
    if (!open_file || open_shard != shard) open_file.emplace(path_of(shard), File::Mode::read);
    open_shard = shard;
    return *open_file;
  }

  void check_shard(int64_t shard) {
    const File& file = file_of(shard);
    const int64_t header = index.headers.bytes[shard];
    const int64_t bytes = header + index.layout.shards().part(shard).count * value_bytes;
    if (file.size() != bytes) {
      throw DamagedCheckpoint(
          fmt::format("{} has {} bytes and should have {}", path_of(shard), file.size(), bytes));
    }
    if (checksum(file.read_up_to(header)) != index.headers.checksums[shard]) {
      throw DamagedCheckpoint(path_of(shard) + " fails its checksum in the header");
    }
    file_bytes += bytes;
  }

  void read_unverified(Range range, float* out) {
    index.layout.shards().split(range, [&](int64_t shard, Range piece) {
      const int64_t offset = index.byte_offset(shard, piece.first);
      file_of(shard).read_at(offset, out + (piece.first - range.first), piece.count * value_bytes);
    });
  }

  void verify_block(int64_t block) {
    if (verified[block]) return;
    const Range range = index.layout.blocks().part(block);
    block_buffer.resize(range.count);
    read_unverified(range, block_buffer.data());
    if (checksum(bytes_of(block_buffer.data(), range.count)) != index.block_checksums[block]) {
      throw DamagedCheckpoint(describe_mismatch(range));
    }
    verified[block] = true;
  }

  std::string describe_mismatch(Range range) const {
    const int64_t shard = range.first / index.layout.shards().length;
    const std::string& from = index.layout.tensor_at(range.first).name;
    const std::string& to = index.layout.tensor_at(range.end() - 1).name;
    return fmt::format("{} fails its checksum {}", path_of(shard),
                       from == to ? "in " + from : fmt::format("between {} and {}", from, to));
  }
};

Checkpoint::Checkpoint(std::filesystem::path folder) : contents_(std::make_unique<Contents>()) {
  contents_->folder = std::move(folder);
  reporting_damage([&] {
    const std::filesystem::path index = contents_->folder / index_name;
    contents_->index = read_index(index);
    contents_->file_bytes = File(index, File::Mode::read).size();
    for (int64_t shard = 0; shard < shard_count(); ++shard) contents_->check_shard(shard);
  });
  contents_->verified.resize(contents_->index.block_checksums.size());
}

Checkpoint::~Checkpoint() = default;

const std::filesystem::path& Checkpoint::folder() const { return contents_->folder; }
const CheckpointState& Checkpoint::state() const { return contents_->index.state; }
int64_t Checkpoint::format_version() const { return state().format_version; }
int64_t Checkpoint::shard_count() const { return contents_->index.layout.shards().count(); }
int64_t Checkpoint::file_bytes() const { return contents_->file_bytes; }
std::vector<NamedTensor> Checkpoint::tensors() const { return contents_->index.layout.tensors(); }

void Checkpoint::read(const std::string& name, const Box& box, const Tensor& out) {
  const StreamLayout& layout = contents_->index.layout;
  const auto read_run = [&](Range run, float* values) {
    layout.blocks().split(run, [&](int64_t block, Range piece) {
      contents_->verify_block(block);
      contents_->read_unverified(piece, values + (piece.first - run.first));
    });
  };
  reporting_damage([&] { layout.for_each_run(name, box, out, read_run); });
}

void Checkpoint::verify(int share, int shares) {
  const int64_t blocks = contents_->index.layout.blocks().count();
  reporting_damage([&] {
    for (int64_t block = blocks * share / shares; block < blocks * (share + 1) / shares; ++block) {
      contents_->verify_block(block);
    }
  });
}

void Checkpoint::trust() { contents_->verified.assign(contents_->verified.size(), true); }

std::unique_ptr<TensorSource> tensors_under(std::shared_ptr<TensorSource> source,
                                            std::string prefix) {
  return std::make_unique<Subset>(std::move(source), std::move(prefix));
}

}  // namespace weft
