weft_library(architecture COLD PUBLIC weft_io)
