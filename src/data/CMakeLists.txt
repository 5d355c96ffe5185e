weft_library(data PUBLIC weft_tokenizer PRIVATE Threads::Threads weft::Random123)
if(WEFT_ARROW)
  add_dependencies(weft_data weft-tables)
endif()
