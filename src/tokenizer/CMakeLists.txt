weft_library(tokenizer PUBLIC weft_io PRIVATE weft::PCRE2)
