// Chat templates, which Jinja2 itself renders in a confined child process. chat/ has its Python.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "io/child_process.h"
#include "tokenizer/tokenizer.h"

namespace weft {

inline constexpr const char* chat_template_name = "chat_template.jinja";

/// All that decides how a conversation is rendered.
struct ChatSettings {
  /// Takes the templates from the files as transformers does. `date` is what strftime_now gives, as
  /// YYYY-MM-DD, and an empty one is today.
  ChatSettings(const TokenizerFiles& files, ScoredTurns score, const std::string& date);

  /// The setup of the child process, as JSON. It is empty if the files have no template, and has
  /// the date only if a template asks for it.
  std::string json;
};

/// Makes `source` the only template of the files.
void set_chat_template(TokenizerFiles& files, const std::string& source);

/// Returns the local date as YYYY-MM-DD.
std::string today();

/// Each function takes the fields of a row, by their roles, as JSON values. A refusal's message
/// does not name the row. Each thread needs its own renderer.
class ChatRenderer {
 public:
  using Fields = std::map<std::string, std::string>;

  struct Conversation {
    std::string text;
    std::vector<size_t> bounds;  ///< The start and the end of each scored span, in bytes.
  };

  struct Prompt {
    std::string text;
    std::string ending;  ///< What the template ends the assistant's turn with, if anything.
  };

  ChatRenderer(const ChatSettings& settings, const Tokenizer& tokenizer);

  /// Takes "messages", or "prompt" and "completion".
  Conversation conversation(const Fields& fields);
  /// Returns the prompt, and then the whole conversation with "chosen" and with "rejected".
  std::array<std::string, 3> pair(const Fields& fields);
  /// Renders "prompt" with the generation prompt.
  Prompt prompt(const Fields& fields);

 private:
  Conversation ask(const char* request, const Fields& fields);
  Conversation take_answer();

  ChildProcess child_;
  bool has_started_ = false;
};

}  // namespace weft
