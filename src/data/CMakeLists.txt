weft_library(data
  SOURCES atomic_file.cpp cache_file.cpp corpus_encoder.cpp decompress.cpp descriptor.cpp draws.cpp
          file.cpp json_file.cpp json_rows.cpp masking.cpp megatron_writer.cpp mixture.cpp
          new_folders.cpp position.cpp prepare.cpp row_format.cpp source.cpp source_paths.cpp
          text_cache.cpp text_file.cpp token_file.cpp training_stream.cpp utf8.cpp
          validation_set.cpp tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/decoder.cpp
          tokenizer/encoder.cpp tokenizer/files.cpp tokenizer/merges.cpp tokenizer/normalizer.cpp
          tokenizer/parts.cpp tokenizer/pattern.cpp tokenizer/pre_tokenizer.cpp
          tokenizer/templates.cpp tokenizer/tokenizer.cpp tokenizer/unicode.cpp
          tokenizer/word_piece.cpp
  PUBLIC nlohmann_json::nlohmann_json
  PRIVATE Threads::Threads ZLIB::ZLIB weft::PCRE2 weft::Random123 weft::utf8proc weft::zstd)
