// An event file is a sequence of TFRecords, each holding a tensorflow.Event. weft needs so few
// fields that it encodes them here, and so does not depend on a protobuf library.
#include "train/output/event_file.h"

#include <bit>
#include <chrono>

namespace weft {
namespace {

static_assert(std::endian::native == std::endian::little);

// Field numbers of event.proto and summary.proto.
constexpr int event_wall_time = 1;
constexpr int event_step = 2;
constexpr int event_file_version = 3;
constexpr int event_summary = 5;
constexpr int event_session_log = 7;
constexpr int session_log_status = 1;
constexpr int summary_value = 1;
constexpr int value_tag = 1;
constexpr int value_simple_value = 2;

constexpr int status_start = 1;

enum class Wire { varint = 0, fixed64 = 1, bytes = 2, fixed32 = 5 };

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, Wire wire, std::string_view content) {
  std::string bytes = varint(number * 8 + static_cast<int>(wire));
  if (wire == Wire::bytes) bytes += varint(content.size());
  return bytes.append(content);
}

/// Returns the CRC-32C, rotated and offset as the TFRecord format requires.
uint32_t masked_checksum(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82F63B78U);
  }
  return std::rotr(~crc, 15) + 0xA282EAD8U;
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// TensorBoard reads a folder's files in the order of their names.
EventFile::EventFile(const std::filesystem::path& folder, int64_t first_step)
    : file_(folder / fmt::format("events.out.tfevents.{:.6f}.weft", unix_seconds()),
            File::Mode::replace) {
  write_event(0, field(event_file_version, Wire::bytes, "brain.Event:2"));
  const std::string start = field(session_log_status, Wire::varint, varint(status_start));
  write_event(first_step, field(event_session_log, Wire::bytes, start));
}

void EventFile::append(int64_t step, const Scalars& scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary += field(summary_value, Wire::bytes,
                     field(value_tag, Wire::bytes, tag) +
                         field(value_simple_value, Wire::fixed32, raw(static_cast<float>(value))));
  }
  write_event(step, field(event_summary, Wire::bytes, summary));
}

void EventFile::write_event(int64_t step, std::string_view content) {
  std::string event = field(event_wall_time, Wire::fixed64, raw(unix_seconds())) +
                      field(event_step, Wire::varint, varint(step));
  event += content;
  const std::string length = raw<uint64_t>(event.size());
  file_.append(length + raw(masked_checksum(length)) + event + raw(masked_checksum(event)));
}

}  // namespace weft
