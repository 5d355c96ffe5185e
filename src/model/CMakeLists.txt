weft_library(model PUBLIC weft_architecture weft_memory)
