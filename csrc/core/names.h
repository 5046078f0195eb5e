#pragma once

#include <span>
#include <string>

namespace bucketred {

// "a.weight and a.bias". Many are folded, as in "layers.{0-11}.{weight,bias}", and what is still
// too long ends in "and 40 more".
std::string name_parameters(std::span<const std::string> names);

}  // namespace bucketred
