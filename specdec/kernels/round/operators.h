// The operators between a round's passes. They walk trees and follow pointers, which suits scalar code.
//
// A processor runs an operator's items in turn. A GPU gives each item a block, and NVRTC compiles this same file for it.
// Only `logits.h`, the noise key and `accept` can change a token: all else decides which drafts are tried.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#include <utility>
#endif

namespace specdec::rounds {

// In this order, since each builds on those before it.
#include "device.h"
#include "table.h"
#include "tokens.h"
#include "calibration.h"
#include "retrieval.h"
#include "history.h"
#include "outlines.h"
#include "layout.h"
#include "logits.h"
#include "trees.h"
#include "acceptance.h"

#define SPECDEC_OPERATORS(X)                                                                                       \
  X(admit) X(remember) X(offer_backlog) X(offer_block) X(begin_trees) X(grow_trees) X(offer_drafts) X(assign_rows) \
  X(lay_out) X(lay_out_logits) X(add_biases) X(penalise) X(bar_tokens) X(find_favoured) X(accept) X(follow)         \
  X(write_slots) X(move_slots)

// Addresses and integers alike.
struct Arguments {
  i64 values[6];
};

template <class Parameter>
Parameter take(const i64*& next) { return (Parameter)*next++; }

template <class... Parameters>
struct Call {
  Call(void (*run)(Thread, Parameters...), Thread thread, Parameters... values) { run(thread, values...); }
};

template <class... Parameters>
void call(void (*run)(Thread, Parameters...), Thread thread, const Arguments& arguments) {
  const i64* next = arguments.values;
  Call<Parameters...>{run, thread, take<Parameters>(next)...};  // braces evaluate from left to right
}

#ifdef __CUDACC_RTC__
#define SPECDEC_KERNEL(name)                                                     \
  extern "C" __global__ void specdec_##name(Arguments arguments) {               \
    call(name, {int(blockIdx.x), int(threadIdx.x), int(blockDim.x)}, arguments); \
  }
SPECDEC_OPERATORS(SPECDEC_KERNEL)
#endif

}  // namespace specdec::rounds
