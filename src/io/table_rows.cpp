#include "io/table_rows.h"

#include <csignal>
#include <cstring>

#include "io/child_process.h"
#include "io/row_reader.h"

namespace weft {
namespace {

std::vector<std::string> table_command(const std::filesystem::path& file,
                                       std::vector<std::string> wanted) {
  const std::filesystem::path own = std::filesystem::read_symlink("/proc/self/exe");
  wanted.insert(wanted.begin(), {own.parent_path() / "weft-tables", file});
  return wanted;
}

class TableRowReader : public RowReader {
 public:
  TableRowReader(const std::filesystem::path& file, const std::vector<std::string>& wanted)
      : name_(file),
        child_(
            table_command(file, wanted),
            fmt::format("{} needs that program, which a build has only with Apache Arrow. Build "
                        "weft with Arrow, as install.md says, or convert the file to JSON Lines.",
                        name_)) {}

  bool read(ByteRange range, RowBlock& block) override {
    if (!std::exchange(has_asked_, true)) child_.send(bytes_of(&range));
    std::optional<std::string> answer = child_.receive();
    if (!answer) refuse_after_end();
    if (answer->empty()) return has_asked_ = false;
    TableTrailer trailer;
    expect(answer->size() >= sizeof trailer, "a weft-tables of this version");
    const size_t size = answer->size() - sizeof trailer;
    std::memcpy(&trailer, answer->data() + size, sizeof trailer);
    answer->resize(size);
    if (trailer.exit_code != 0) throw Error(static_cast<ExitCode>(trailer.exit_code), *answer);
    block = {.lines = std::move(*answer),
             .first = {.file = {}, .number = trailer.first_row + 1, .in_table = true},
             .has_cells = trailer.has_cells != 0,
             .position = trailer.position};
    return true;
  }

 private:
  [[noreturn]] void refuse_after_end() {
    const int signal = child_.fatal_signal();
    if (signal == SIGKILL) fail("the reader of {} was killed, perhaps for lack of memory.", name_);
    if (signal != 0) refuse("{} is damaged: it crashed Arrow's reader. Copy it again.", name_);
    refuse(
        "{} needs weft-tables, which could not run. Install the Apache Arrow libraries that it was "
        "built with, or convert the file to JSON Lines.",
        name_);
  }

  std::string name_;
  ChildProcess child_;
  bool has_asked_ = false;
};

}  // namespace

std::unique_ptr<RowReader> open_table_rows(const std::filesystem::path& file,
                                           const std::vector<std::string>& wanted) {
  return std::make_unique<TableRowReader>(file, wanted);
}

}  // namespace weft
