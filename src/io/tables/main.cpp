// weft-tables FILE COLUMN...: serves a table's rows to weft, as io/table_rows.h describes.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "base/words.h"
#include "io/child_process.h"
#include "io/row_reader.h"
#include "io/table_rows.h"
#include "io/tables/json_lines.h"

namespace weft::tables {
namespace {

/// It does not return, because Arrow's threads may still be reading ahead.
[[noreturn]] void leave() { _exit(0); }

void answer(std::string& text, const TableTrailer& trailer) {
  if (!send_message(STDOUT_FILENO, text.append(bytes_of(&trailer)))) leave();
  text.clear();
}

class Server {
 public:
  Server(const std::string& path, const IsWanted& is_wanted) {
    const std::string name = folded(path);
    const bool is_parquet = name.ends_with(".parquet");
    has_cells_ = !is_parquet && !name.ends_with(".arrow") && !name.ends_with(".feather");
    table_ = (is_parquet ? open_parquet : has_cells_ ? open_csv : open_arrow)(path, is_wanted);
  }

  void serve(ByteRange range) {
    std::string lines;
    TableTrailer trailer{.has_cells = has_cells_ ? 1 : 0};
    while (find_slice(range.from) && position() < range.until) {
      const int64_t count = std::min(slice_rows, rows_.count - done_);
      if (position() >= range.from) {
        if (lines.empty()) trailer.first_row = rows_.first + done_;
        append_json_lines(rows_, done_, count, has_cells_, lines);
      }
      done_ += count;
      trailer.position = position();
      if (lines.size() >= row_block_bytes) answer(lines, trailer);
    }
    if (!lines.empty()) answer(lines, trailer);
    send_message(STDOUT_FILENO, "");
  }

 private:
  bool find_slice(int64_t from) {
    while (done_ == rows_.count && !ended_) {
      std::optional<Rows> next = table_(from);
      ended_ = !next;
      rows_ = std::move(next).value_or(Rows{});
      done_ = 0;
    }
    return !ended_;
  }

  int64_t position() const { return offset_of_part(done_, rows_.count, rows_.begin, rows_.end); }

  Table table_;
  bool has_cells_ = false;
  bool ended_ = false;
  Rows rows_;
  int64_t done_ = 0;
};

[[noreturn]] void serve_file(const std::string& path, const std::vector<std::string>& wanted) {
  std::optional<Server> server;
  std::string message;
  ExitCode code = ExitCode::bad_input;
  try {
    server.emplace(path, [&](const std::string& column) {
      return std::ranges::count(wanted, folded(column)) > 0;
    });
    while (const std::optional<std::string> request = receive_message(STDIN_FILENO)) {
      ByteRange range;
      expect(request->size() == sizeof range, "a request from a weft of this version");
      std::memcpy(&range, request->data(), sizeof range);
      server->serve(range);
    }
    leave();
  } catch (const Error& error) {
    code = error.code();
    message = error.what();
  } catch (const std::exception& error) {
    message = fmt::format("{} is cut off or damaged ({:.200}). Copy it again.", path,
                          without_blanks(error.what()));
  }
  answer(message, {.exit_code = static_cast<int64_t>(code)});
  leave();
}

}  // namespace
}  // namespace weft::tables

int main(int argc, char** argv) {
  if (argc >= 3) weft::tables::serve_file(argv[1], {argv + 2, argv + argc});
  std::fputs("weft runs this program to read Parquet, Arrow and CSV files.\n", stderr);
  return 2;
}
