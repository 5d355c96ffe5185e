# The inventory follows from a config alone, so tools that build no model can link it too.
weft_library(families
  SOURCES bert.cpp edits.cpp families.cpp fields.cpp gpt2.cpp llama.cpp moe_families.cpp
          portable_config.cpp rotary.cpp spelling.cpp tasks.cpp upcycled_config.cpp
          ../inventory.cpp
  PUBLIC nlohmann_json::nlohmann_json)
