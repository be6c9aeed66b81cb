// Which of the compiled kernels this processor can run, and how it reads memory fastest.
#pragma once

#include <string>
#include <vector>

#include "ops.h"

namespace specdec {

// Best first. It is exported, so that the tests can put an emulated processor in its place.
__attribute__((visibility("default"))) std::vector<const InstructionSet*> supported_sets();

// Throws if this processor cannot run it.
const InstructionSet& find_set(const std::string& name);

extern const bool is_zen5_or_later;

}  // namespace specdec
