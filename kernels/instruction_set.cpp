// Compiled once for each instruction set, which FORETREE_SET names.
// A set with a FORETREE_BASE differs from that one only in its integer products, and borrows all the rest.
#define FORETREE_QUOTE(text) #text
#define FORETREE_TEXT(text) FORETREE_QUOTE(text)

#include FORETREE_SET_HEADER
#include "compute/experts.h"
#include "compute/int_attention.h"
#include "compute/linear.h"

#ifdef FORETREE_BASE
namespace foretree::FORETREE_BASE {
const Kernels& kernels();
}

namespace foretree::FORETREE_SET {

static void base_linear(const Linear& op, const Pool& pool) { FORETREE_BASE::kernels().linear(op, pool); }

static void own_attention(const FullAttention& op, const Pool& pool) {
  if (multiplies(op.rows, hadamard_group(padded_head(op.head_size)))) return int_attention(op, pool);
  FORETREE_BASE::kernels().int_attention(op, pool);
}

const Kernels& kernels() {
  static const Kernels table = [] {
    Kernels own = FORETREE_BASE::kernels();
    own.name = FORETREE_TEXT(FORETREE_SET), own.linear = linear<base_linear>;
    own.experts = experts<linear<base_linear>>, own.int_attention = own_attention;
    return own;
  }();
  return table;
}

}  // namespace foretree::FORETREE_SET
#else
#include "compute/attention.h"
#include "compute/convolution.h"
#include "compute/embed.h"
#include "compute/gate.h"
#include "compute/noise.h"
#include "compute/rank.h"
#include "compute/recurrence.h"
#include "compute/sampling.h"

namespace foretree::FORETREE_SET {

const Kernels& kernels() {
  static constexpr Kernels table = {FORETREE_TEXT(FORETREE_SET),
                                    linear<float_linear>,
                                    add_norm,
                                    embed,
                                    attention,
                                    commit,
                                    rank,
                                    noise,
                                    sample,
                                    penalize,
                                    log_sum_exp,
                                    likeliest,
                                    gate,
                                    experts<linear<float_linear>>,
                                    convolve,
                                    recur,
                                    int_attention};
  return table;
}

}  // namespace foretree::FORETREE_SET
#endif
