# Each layer includes only those before it.
foreach(layer parallel memory model optim data hub checkpoint train generate cli)
  add_subdirectory(${layer})
endforeach()
