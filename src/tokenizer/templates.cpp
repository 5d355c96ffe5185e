#include "tokenizer/templates.h"

#include "tokenizer/spec.h"

namespace weft::tokenizing {
namespace {

std::vector<TemplateItem> read_template(const Json& pieces, const Json& special_tokens) {
  std::vector<TemplateItem> items;
  for (const Json& piece : pieces) {
    const bool is_text = piece.contains("Sequence");
    const Json& fields = piece.at(is_text ? "Sequence" : "SpecialToken");
    const auto name = fields.at("id").get<std::string>();
    const int32_t type = token_id(fields.at("type_id"));
    if (is_text) {
      items.push_back({name == "A" ? TemplateItem::first_text : TemplateItem::second_text, type});
      continue;
    }
    for (const Json& id : special_tokens.at(name).at("ids")) {
      items.push_back({TemplateItem::special, type, token_id(id)});
    }
  }
  return items;
}

}  // namespace

Templates::Templates(const Json& spec) {
  int count = 0;
  for_each_step(spec, "processors", [&](const Json& step, const std::string& type) {
    if (type == "ByteLevel") return;  // It only trims offsets.
    if (++count > 1) refuse_component("post-processor", type + " after another template");
    if (type == "TemplateProcessing") {
      single = read_template(step.at("single"), step.at("special_tokens"));
      pair = read_template(step.at("pair"), step.at("special_tokens"));
    } else if (type == "BertProcessing") {
      const int32_t separator = token_id(step.at("sep").at(1));
      single = {
          {.id = token_id(step.at("cls").at(1))}, {TemplateItem::first_text}, {.id = separator}};
      pair = single;
      pair.push_back({TemplateItem::second_text, 1});
      pair.push_back({.type = 1, .id = separator});
    } else {
      refuse_component("post-processor", type);
    }
  });

  int texts = 0;
  for (const TemplateItem& item : single) {
    if (item.kind == TemplateItem::special) {
      (texts == 0 ? before : after).push_back(item.id);
    } else {
      ++texts;
    }
  }
  if (texts != 1) refuse("the template for a single text does not hold it exactly once");
}

}  // namespace weft::tokenizing
