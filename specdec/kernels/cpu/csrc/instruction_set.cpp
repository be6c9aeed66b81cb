// Compiled once per instruction set, with SPECDEC_ISA as its name.
#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "embed.h"
#include "experts.h"
#include "linear.h"
#include "low_rank.h"
#include "pack.h"
#include "sampling.h"

#define SPECDEC_QUOTE(name) #name
#define SPECDEC_NAME(name) SPECDEC_QUOTE(name)

namespace specdec::SPECDEC_ISA {

extern const InstructionSet kernels{
    SPECDEC_NAME(SPECDEC_ISA), pack, linear, shrink, expand, experts, rescale, gate, soft_cap, delta_rule, embed, attention, top_tokens, log_sum_exp};

}  // namespace specdec::SPECDEC_ISA
