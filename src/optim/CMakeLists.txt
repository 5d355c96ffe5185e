weft_library(optim SOURCES learning_rate.cpp optimizer.cpp)
