weft_library(hub PUBLIC weft_architecture weft_kernels weft_tokenizer PRIVATE weft_data weft::libzip)
