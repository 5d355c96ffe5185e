weft_library(architecture PUBLIC weft_io)
