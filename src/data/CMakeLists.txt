weft_library(data PUBLIC weft_tokenizer PRIVATE Threads::Threads weft::Random123)
