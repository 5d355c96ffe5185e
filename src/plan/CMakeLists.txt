weft_library(plan PUBLIC weft_train)
