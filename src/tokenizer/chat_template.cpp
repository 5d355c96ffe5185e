#include "tokenizer/chat_template.h"

#include <csignal>
#include <cstdlib>
#include <ctime>
#include <sstream>

#include "chat_sources.h"
#include "io/file.h"
#include "io/text_file.h"
#include "tokenizer/parts.h"
#include "tokenizer/side_settings.h"

namespace weft {
namespace {

using tokenizing::Json;

constexpr const char* jinja_cure =
    "Chat templates need Python 3.10 or later with Jinja2 3.1.6 or later. Run `pip install "
    "--upgrade jinja2`, and set WEFT_PYTHON to that Python.";

/// A program that was built on another machine takes this one's Python.
std::string python_program() {
  const char* chosen = std::getenv("WEFT_PYTHON");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  const std::filesystem::path configured = tokenizing::configured_python;
  return configured.is_relative() || path_exists(configured) ? configured.string() : "python3";
}

std::vector<std::string> worker_command(const ChatSettings& settings) {
  using namespace tokenizing;
  if (settings.json.empty()) {
    refuse(
        "a conversation needs a chat template, and the tokenizer's files have none. Name a Jinja "
        "file in data.chat-template, or use an instruction-tuned model's tokenizer.");
  }
  const std::string python = python_program();
  std::vector<std::string> command{python, "-c", chat_start_source,
                                   python == configured_python ? configured_python_path : ""};
  for (const auto& [name, source] :
       {std::pair{"chat_sandbox", chat_sandbox_source},
        std::pair{"chat_messages", chat_messages_source},
        std::pair{"chat_turns", chat_turns_source}, std::pair{"chat_worker", chat_worker_source}}) {
    command.insert(command.end(), {name, source});
  }
  return command;
}

/// Returns the templates that transformers may choose, by name. Files win over the config.
Json templates_in(const TokenizerFiles& files, const Json& settings) {
  Json templates = Json::object();
  for (const auto& [name, file] :
       {std::pair{"default", chat_template_name},
        std::pair{"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    if (files.contains(file)) templates[name] = decode_text(files.at(file), file);
  }
  if (templates.contains("default")) return templates;
  Json listed = settings.value("chat_template", Json());
  if (listed.is_null()) {
    listed = tokenizing::parse_file(files, "chat_template.json", "the tokenizer")["chat_template"];
  }
  if (listed.is_string()) templates["default"] = listed;
  if (!listed.is_array()) return templates;
  for (Json& entry : listed) {
    if (!entry.is_object() || !entry["template"].is_string()) continue;
    if (entry["name"] != "default" && entry["name"] != "tool_use") continue;
    templates[entry["name"].get<std::string>()] = entry["template"];
  }
  return templates;
}

}  // namespace

ChatSettings::ChatSettings(const TokenizerFiles& files, ScoredTurns score,
                           const std::string& date) {
  const Json settings = tokenizing::side_settings(files, "the tokenizer");
  const Json templates = templates_in(files, settings);
  if (!templates.contains("default")) return;
  Json variables = Json::object();
  for (const Json& roles : {settings, settings.value("extra_special_tokens", Json())}) {
    if (!roles.is_object()) continue;
    for (const auto& role : roles.items()) {
      if (!role.key().ends_with("_token")) continue;
      const std::string token = tokenizing::token_with_role(roles, role.key().c_str());
      if (!token.empty()) variables[role.key()] = token;
    }
  }
  const bool uses_date = templates.dump().find("strftime_now") != std::string::npos;
  constexpr std::array scores = {"assistant", "last", "all"};
  json = Json{{"templates", templates},
              {"variables", variables},
              {"score", scores.at(static_cast<size_t>(score))},
              {"date", !uses_date     ? "1970-01-01"
                       : date.empty() ? today()
                                      : date}}
             .dump();
}

void set_chat_template(TokenizerFiles& files, const std::string& source) {
  std::erase_if(files, [](const auto& file) {
    return file.first == "chat_template.json" ||
           file.first.starts_with("additional_chat_templates/");
  });
  files[chat_template_name] = source;
  Json config = tokenizing::parse_file(files, "tokenizer_config.json", "the tokenizer");
  if (config.erase("chat_template") > 0) files["tokenizer_config.json"] = config.dump(2);
}

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  return fmt::format("{}-{:02}-{:02}", local.tm_year + 1900, local.tm_mon + 1, local.tm_mday);
}

ChatRenderer::ChatRenderer(const ChatSettings& settings, const Tokenizer& tokenizer)
    : child_(worker_command(settings), jinja_cure) {
  Json setup = Json::parse(settings.json);
  Json& added = setup["added_tokens"] = Json::array();
  for (const auto& [text, id] : tokenizer.parts().added) added.push_back(text);
  child_.send(setup.dump());
  take_answer();
  has_started_ = true;
}

ChatRenderer::Conversation ChatRenderer::conversation(const Fields& fields) {
  return ask("conversation", fields);
}

std::array<std::string, 3> ChatRenderer::pair(const Fields& fields) {
  const auto [text, ends] = ask("pair", fields);
  return {text.substr(0, ends.at(0)), text.substr(ends[0], ends.at(1) - ends[0]),
          text.substr(ends[1])};
}

ChatRenderer::Prompt ChatRenderer::prompt(const Fields& fields) {
  const auto [text, ends] = ask("prompt", fields);
  return {text.substr(0, ends.at(0)), text.substr(ends[0])};
}

ChatRenderer::Conversation ChatRenderer::ask(const char* request, const Fields& fields) {
  std::string message = fmt::format(R"({{"request":"{}")", request);
  for (const auto& [role, value] : fields) message += fmt::format(R"(,"{}":{})", role, value);
  child_.send(message + '}');
  return take_answer();
}

ChatRenderer::Conversation ChatRenderer::take_answer() {
  const std::optional<std::string> answer = child_.receive();
  if (!answer) {
    const int signal = child_.fatal_signal();
    if (signal == SIGPROF) refuse("the chat template ran for more than 5 s, and was stopped.");
    if (signal == SIGKILL) fail("Jinja2 was killed, perhaps for lack of memory.");
    if (has_started_ || signal != 0) refuse("the chat template crashed Jinja2.");
    refuse("{} cannot run the chat template. {}", python_program(), jinja_cure);
  }
  if (answer->starts_with('-')) refuse("{}", answer->substr(1));
  const size_t line_end = answer->find('\n');
  expect(line_end != std::string::npos, "offsets from the chat template's process");
  Conversation result{answer->substr(line_end + 1), {}};
  std::istringstream offsets(answer->substr(1, line_end));
  for (size_t offset = 0; offsets >> offset;) {
    result.bounds.push_back(std::min(offset, result.text.size()));
  }
  return result;
}

}  // namespace weft
