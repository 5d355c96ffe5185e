# A folder is one library, and includes only those before it. scripts/check_includes.py reads this list.
set(layers
  io parallel tokenizer memory optim architecture model data hub checkpoint deck engine train
  generate plan cli)
foreach(layer ${layers})
  add_subdirectory(${layer})
endforeach()
