weft_library(generate PUBLIC weft_engine)
