weft_library(memory PUBLIC weft_parallel)
