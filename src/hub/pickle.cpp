#include "hub/pickle.h"

#include <cstring>

#include "hub/stored_tensor.h"

namespace weft::hub {
namespace {

using Kind = Pickled::Kind;

/// A tensor takes about 30 operations, so this allows some 60,000 tensors in one file.
constexpr int64_t max_operations = 2'000'000;
/// No call or persistent id that torch writes has more arguments. The limit keeps a pickle from
/// copying one long tuple over and over.
constexpr int64_t max_arguments = 8;

}  // namespace

const Pickled& Unpickler::next() {
  stack_.clear();
  memo_.clear();
  marks_.clear();
  while (true) {
    const auto opcode = static_cast<Opcode>(take_unsigned(1));
    if (opcode == Opcode::stop) return top();
    if (++operations_ > max_operations) {
      refuse("{} has a pickle of more than {} operations. Save the model in more shards.",
             file_.string(), max_operations);
    }
    run(opcode);
  }
}

void Unpickler::run(Opcode opcode) {
  const auto make_tuple = [&](int64_t count) { push({.kind = Kind::tuple, .items = pop(count)}); };
  switch (opcode) {
    case Opcode::protocol:
      if (const int64_t protocol = take_unsigned(1); protocol > 3) {
        refuse("{} uses pickle protocol {}. Save it with torch.save's default, 2.", file_.string(),
               protocol);
      }
      return;
    case Opcode::none:
      return push({});
    case Opcode::new_false:
    case Opcode::new_true:
      return push({Kind::integer, opcode == Opcode::new_true ? 1 : 0});
    case Opcode::uint8:
      return push({Kind::integer, take_unsigned(1)});
    case Opcode::uint16:
      return push({Kind::integer, take_unsigned(2)});
    case Opcode::int32:
      return push({Kind::integer, static_cast<int32_t>(take_unsigned(4))});
    case Opcode::long1:
      return read_long();
    case Opcode::float64:
      return push({.kind = Kind::other_number, .text = take(8)});
    case Opcode::short_string:
      return push({.kind = Kind::text, .text = take(take_unsigned(1))});
    case Opcode::string:
    case Opcode::unicode:
      return push({.kind = Kind::text, .text = take(take_unsigned(4))});
    case Opcode::global:
      return read_global();
    case Opcode::put:
    case Opcode::long_put:
      memo_[take_unsigned(opcode == Opcode::put ? 1 : 4)] = &top();
      return;
    case Opcode::get:
    case Opcode::long_get:
      stack_.push_back(memo_[take_unsigned(opcode == Opcode::get ? 1 : 4)]);
      return require(stack_.back() != nullptr);
    case Opcode::mark:
      return marks_.push_back(std::ssize(stack_));
    case Opcode::empty_tuple:
      return make_tuple(0);
    case Opcode::tuple1:
    case Opcode::tuple2:
    case Opcode::tuple3:
      return make_tuple(1 + static_cast<int>(opcode) - static_cast<int>(Opcode::tuple1));
    case Opcode::tuple:
      return make_tuple(count_since_mark());
    case Opcode::empty_list:
      return push({Kind::list});
    case Opcode::append:
      return extend(Kind::list, 1);
    case Opcode::appends:
      return extend(Kind::list, count_since_mark());
    case Opcode::empty_dict:
      return push({Kind::dict});
    case Opcode::set_item:
      return extend(Kind::dict, 2);
    case Opcode::set_items:
      return extend(Kind::dict, count_since_mark());
    case Opcode::reduce:
      return reduce();
    case Opcode::persistent_id:
      require(top().kind == Kind::tuple && std::ssize(top().items) <= max_arguments);
      return push({.kind = Kind::persistent, .items = pop(1)[0]->items});
    case Opcode::build:
      pop(1);  // A state dict's _metadata.
      return;
    default:
      refuse(
          "{} has pickle opcode {:#04x}, which a plain dict of tensors does not use. Save the "
          "model's state_dict() instead.",
          file_.string(), static_cast<int>(opcode));
  }
}

void Unpickler::read_global() {
  const std::string_view rest = bytes_.substr(position_, max_name_bytes);
  const size_t module_end = rest.find('\n');
  require(module_end != std::string_view::npos);
  const size_t end = rest.find('\n', module_end + 1);
  require(end != std::string_view::npos);
  push({.kind = Kind::global, .text = take(static_cast<int64_t>(end))});
  take(1);
}

void Unpickler::read_long() {
  const std::string_view digits = take(take_unsigned(1));
  if (digits.size() > sizeof(int64_t)) return push({Kind::other_number});
  const bool negative = !digits.empty() && static_cast<signed char>(digits.back()) < 0;
  int64_t value = negative ? -1 : 0;
  std::memcpy(&value, digits.data(), digits.size());
  push({Kind::integer, value});
}

void Unpickler::reduce() {
  const std::vector<const Pickled*> parts = pop(2);
  const Pickled& function = *parts[0];
  const Pickled& arguments = *parts[1];
  require(function.kind == Kind::global && arguments.kind == Kind::tuple &&
          std::ssize(arguments.items) <= max_arguments);
  if (function.text == "collections\nOrderedDict" && arguments.items.empty()) {
    return push({Kind::dict});
  }
  if (function.text != "torch._utils\n_rebuild_tensor_v2" &&
      function.text != "torch._utils\n_rebuild_parameter") {
    std::string name(function.text);
    name[name.find('\n')] = '.';
    refuse(
        "{} asks to call {}, and weft runs no pickled code. Save a plain state_dict(), or use "
        "safetensors.",
        file_.string(), shown(name));
  }
  push({.kind = Kind::call, .text = function.text, .items = arguments.items});
}

void Unpickler::extend(Kind kind, int64_t count) {
  const std::vector<const Pickled*> items = pop(count);
  require(top().kind == kind && (kind != Kind::dict || count % 2 == 0));
  top().items.insert(top().items.end(), items.begin(), items.end());
}

std::string_view Unpickler::take(int64_t count) {
  if (count > std::ssize(bytes_) - position_) refuse_broken(file_, "its pickle is cut off");
  position_ += count;
  return bytes_.substr(position_ - count, count);
}

int64_t Unpickler::take_unsigned(int64_t bytes) {
  int64_t value = 0;
  std::memcpy(&value, take(bytes).data(), bytes);
  return value;
}

void Unpickler::push(Pickled value) { stack_.push_back(&values_.emplace_back(std::move(value))); }

Pickled& Unpickler::top() {
  require(!stack_.empty());
  return *stack_.back();
}

std::vector<const Pickled*> Unpickler::pop(int64_t count) {
  require(count >= 0 && count <= std::ssize(stack_));
  std::vector<const Pickled*> items(stack_.end() - count, stack_.end());
  stack_.resize(stack_.size() - count);
  return items;
}

int64_t Unpickler::count_since_mark() {
  require(!marks_.empty());
  const int64_t count = std::ssize(stack_) - marks_.back();
  marks_.pop_back();
  return count;
}

void Unpickler::require(bool condition) const {
  if (!condition) {
    refuse_broken(file_, fmt::format("its pickle is malformed at byte {}", position_));
  }
}

}  // namespace weft::hub
