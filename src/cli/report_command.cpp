#include <nlohmann/json.hpp>

#include "base/units.h"
#include "cli/commands.h"
#include "cli/run_history.h"
#include "deck/deck_file.h"
#include "io/anchor_path.h"
#include "io/file.h"
#include "io/output_path.h"
#include "report_page.h"
#include "train/output/run_folder.h"

namespace weft {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

/// Rounds to six digits. More would not show in a chart, and would double the page's size.
double rounded(double value) { return std::strtod(fmt::format("{:.6g}", value).c_str(), nullptr); }

Json describe(const Curve& curve) {
  Json points = Json::array();
  for (const Curve::Bin& bin : curve.bins()) {
    Json point = {std::llround(bin.step), std::llround(bin.tokens), rounded(bin.value)};
    if (bin.least != bin.most) point.insert(point.end(), {rounded(bin.least), rounded(bin.most)});
    points.push_back(std::move(point));
  }
  return {{"last", curve.last_value()}, {"points", std::move(points)}};
}

/// Returns the run's settings. A deck that cannot be read, such as one from a later version of
/// weft, is left out, since the curves are still worth showing.
Json describe_settings(const fs::path& run_dir) {
  fs::path deck = saved_deck_path(run_dir);
  if (!fs::exists(deck)) deck = run_dir / "deck.ini";  // The user has replaced the saved one.
  Json settings = Json::object();
  if (!fs::exists(deck)) return settings;
  try {
    for (const Assignment& line : read_deck_file(deck)) settings[line.key].push_back(line.value);
  } catch (const Error& error) {
    print_note(fmt::format("settings are left out. {}", error.what()));
  }
  return settings;
}

Json describe_run(const std::string& operand) {
  const fs::path folder = fs::absolute(operand);
  const RunHistory history = read_history(operand);
  if (history.damaged_lines > 0) {
    print_note(fmt::format("{}: left out {}", operand,
                           format_count(history.damaged_lines, "damaged line")));
  }
  Json curves = Json::object();
  for (const auto& [name, curve] : history.curves) curves[name] = describe(curve);
  Json layers = Json::object();
  for (const auto& [name, by_layer] : history.layers) {
    for (const Curve& curve : by_layer) layers[name].push_back(describe(curve));
  }
  return {{"path", anchor_path(folder.string(), {}).string()},
          {"steps", history.last_step},
          {"restarts", history.restarts},
          {"settings", describe_settings(folder)},
          {"layers", std::move(layers)},
          {"curves", std::move(curves)}};
}

/// Embeds the data in the page. Each "<" is escaped, so that no name can close the script element.
std::string page_with(const Json& runs) {
  std::string data;
  for (const char c : runs.dump(-1, ' ', false, Json::error_handler_t::replace)) {
    data.append(c == '<' ? std::string_view("\\u003c") : std::string_view(&c, 1));
  }
  constexpr std::string_view slot = "RUNS_AS_JSON";
  std::string page = report_page;
  return page.replace(page.find(slot), slot.size(), data);
}

void write_report(const Arguments& arguments) {
  Json runs = Json::array();
  for (const std::string& operand : arguments.operands) runs.push_back(describe_run(operand));
  const fs::path output = arguments.path("output").value_or(fs::current_path() / "report.html");
  if (fs::is_directory(output) || !fs::is_directory(output.parent_path())) {
    refuse("cannot write {}. Give --output a file in a folder that exists", output.string());
  }
  // A run's file is refused even if it does not exist yet, since the run may still write it.
  std::vector<fs::path> run_dirs(arguments.operands.begin(), arguments.operands.end());
  if (is_run_folder(output.parent_path())) run_dirs.push_back(output.parent_path());
  for (const fs::path& run_dir : run_dirs) {
    if (!belongs_to_run(output, run_dir)) continue;
    refuse("this would overwrite {}, which belongs to the run in {}. Choose another --output.",
           output.string(), run_dir.string());
  }
  // Writing to a pipe or a device, such as /dev/stdout, destroys nothing.
  if (!fs::is_other(output)) {
    check_output_file(output, "--output", "a report",
                      has_mark(output, "<title>weft report<", 1024));
  }
  File(output, File::Mode::replace).append(page_with(runs));
  print_result(output.string() + '\n');
}

}  // namespace

Command report_command() {
  return {.name = "report",
          .operands = {"RUN_DIR..."},
          .summary = "Draw the curves of runs on one HTML page.",
          .details =
              "The page needs no network and no other file. Runs are overlaid, and may still be "
              "going. Prints the page's path.",
          .flags = {{"output", "FILE", "Where the page goes; report.html unless given."}},
          .run = write_report};
}

}  // namespace weft
