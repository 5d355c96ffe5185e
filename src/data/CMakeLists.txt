weft_library(data
  SOURCES decompress.cpp file.cpp json_file.cpp text_file.cpp
  PUBLIC nlohmann_json::nlohmann_json
  PRIVATE Threads::Threads ZLIB::ZLIB weft::PCRE2 weft::Random123 weft::utf8proc weft::zstd)
