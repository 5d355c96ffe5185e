// Reads the pickles of torch.save as plain data. A pickle is a program; here its calls are only
// recorded, so nothing in a file is ever run.
#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <string_view>
#include <vector>

#include "base/counts.h"

namespace weft::hub {

enum class Opcode : unsigned char {
  mark = '(',
  empty_tuple = ')',
  stop = '.',
  float64 = 'G',
  int32 = 'J',
  uint8 = 'K',
  uint16 = 'M',
  none = 'N',
  persistent_id = 'Q',
  reduce = 'R',
  string = 'T',
  short_string = 'U',
  unicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  get = 'h',
  long_get = 'j',
  put = 'q',
  long_put = 'r',
  set_item = 's',
  tuple = 't',
  set_items = 'u',
  empty_dict = '}',
  protocol = 0x80,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  new_true = 0x88,
  new_false = 0x89,
  long1 = 0x8a,
};

struct Pickled {
  enum class Kind {
    none,
    integer,
    other_number,
    text,
    tuple,
    list,
    dict,
    global,
    call,
    persistent
  };

  Kind kind = Kind::none;
  int64_t integer = 0;
  /// A string's content. For a global or a call, the module and the name, joined by a line feed.
  std::string_view text;
  /// Elements, arguments, the parts of a persistent id, or keys and values in turn.
  std::vector<const Pickled*> items;
};

class Unpickler {
 public:
  /// `bytes` outlives this; `file` is for messages.
  Unpickler(std::string_view bytes, std::filesystem::path file)
      : bytes_(bytes), file_(std::move(file)) {}

  /// Parses the next pickle. Its values live as long as this object, and may form cycles.
  const Pickled& next();
  int64_t position() const { return position_; }

 private:
  void run(Opcode opcode);
  void read_global();
  void read_long();
  void reduce();
  void extend(Pickled::Kind kind, int64_t count);

  std::string_view take(int64_t count);
  int64_t take_unsigned(int64_t bytes);
  void push(Pickled value);
  Pickled& top();
  std::vector<const Pickled*> pop(int64_t count);
  int64_t count_since_mark();
  void require(bool condition) const;

  std::string_view bytes_;
  std::filesystem::path file_;
  int64_t position_ = 0;
  int64_t operations_ = 0;
  std::deque<Pickled> values_;
  std::vector<Pickled*> stack_;
  std::map<int64_t, Pickled*> memo_;
  std::vector<int64_t> marks_;
};

}  // namespace weft::hub
