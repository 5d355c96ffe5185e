#include "train/file_hasher.h"

#include <set>
#include <sstream>

#include "base/units.h"
#include "train/setup.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr const char* hashes_record = "file hashes";
/// Reading less than this is too quick to deserve a line in the log.
constexpr int64_t least_announced_bytes = int64_t{1} << 30;

struct StampedFile {
  int64_t stamp = 0;
  int64_t bytes = 0;
  std::string path;
};

/// Returns the files as text for a broadcast.
std::string stamp_files(const std::vector<fs::path>& paths) {
  std::string text;
  for (const fs::path& path : std::set(paths.begin(), paths.end())) {
    if (std::error_code ignored; !fs::is_regular_file(path, ignored)) continue;
    // Unlike stat(), opening a file makes an NFS client ask the server for its times.
    const struct stat status = File(path).status();
    Digest stamp;
    stamp.add(path.native());
    for (const int64_t number : {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                                 status.st_ctim.tv_sec, status.st_ctim.tv_nsec}) {
      stamp.add(number);
    }
    text += fmt::format("{} {} {}", stamp.value(), status.st_size, path.native()) + '\0';
  }
  return text;
}

std::vector<StampedFile> parse_stamped_files(const std::string& text) {
  std::istringstream stream(text);
  std::vector<StampedFile> files;
  for (StampedFile file; stream >> file.stamp >> file.bytes; files.push_back(file)) {
    std::getline(stream.ignore(), file.path, '\0');
  }
  return files;
}

/// Collective. Returns the hashes of all blocks of all files, which the ranks take in turn.
std::vector<int64_t> hash_blocks(World& world, const std::vector<StampedFile>& files) {
  std::vector<int64_t> hashes;
  world.agree([&] {
    for (const StampedFile& file : files) {
      for (int64_t block = 0; block < count_hashed_blocks(file.bytes); ++block) {
        const bool is_own = std::ssize(hashes) % world.size() == world.rank();
        hashes.push_back(is_own ? hash_block(File(file.path), block) : 0);
      }
    }
  });
  if (!hashes.empty()) world.sum(hashes);
  return hashes;
}

}  // namespace

void FileHasher::remember(const CheckpointState& state) {
  if (!state.records.contains(hashes_record)) return;
  std::istringstream pairs(state.records.at(hashes_record));
  for (int64_t stamp = 0, hash = 0; pairs >> stamp >> hash;) known_[stamp] = hash;
}

void FileHasher::record_in(CheckpointState& state) const {
  std::string& pairs = state.records[hashes_record] = "";
  for (const auto& [stamp, hash] : used_) pairs += fmt::format("{} {}\n", stamp, hash);
}

FileHashes FileHasher::hash(const std::function<std::vector<fs::path>()>& list) {
  const std::vector<StampedFile> files = parse_stamped_files(world_.broadcast(
      agreed(world_, [&] { return world_.rank() == 0 ? stamp_files(list()) : ""; })));
  std::vector<StampedFile> unknown;
  int64_t bytes = 0;
  for (const StampedFile& file : files) {
    if (known_.contains(file.stamp)) continue;
    unknown.push_back(file);
    bytes += file.bytes;
  }
  if (bytes >= least_announced_bytes) {
    say(world_, fmt::format("hashing {} ({})", format_count(std::ssize(unknown), "file"),
                            format_bytes(bytes)));
  }
  const std::vector<int64_t> blocks = hash_blocks(world_, unknown);
  std::span<const int64_t> rest = blocks;
  for (const StampedFile& file : unknown) {
    known_[file.stamp] = combine_block_hashes(rest.first(count_hashed_blocks(file.bytes)));
    rest = rest.subspan(count_hashed_blocks(file.bytes));
  }
  FileHashes hashes;
  for (const StampedFile& file : files) hashes[file.path] = used_[file.stamp] = known_[file.stamp];
  return hashes;
}

}  // namespace weft
