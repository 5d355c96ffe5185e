// The job of a test program that runs on four ranks. four_ranks.cpp has its main.
#pragma once

#include "kernels/device.h"
#include "parallel/network.h"
#include "parallel/world.h"

namespace weft::four_ranks {

constexpr int ranks = 4;
inline World* world = nullptr;
inline Device* device = nullptr;
inline Network* network = nullptr;

}  // namespace weft::four_ranks
