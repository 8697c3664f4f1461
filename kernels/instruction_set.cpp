// Compiled once for each instruction set, which FORETREE_SET names.
#define FORETREE_QUOTE(text) #text
#define FORETREE_TEXT(text) FORETREE_QUOTE(text)
#define FORETREE_PASTE(set) set##_kernels
#define FORETREE_TABLE(set) FORETREE_PASTE(set)

#include FORETREE_SET_HEADER
#include "compute/attention.h"
#include "compute/embed.h"
#include "compute/linear.h"
#include "compute/noise.h"
#include "compute/rank.h"

namespace foretree {

extern const Kernels FORETREE_TABLE(FORETREE_SET) = {
    FORETREE_TEXT(FORETREE_SET), FORETREE_SET::linear, FORETREE_SET::add_norm, FORETREE_SET::embed,
    FORETREE_SET::attention,     FORETREE_SET::commit, FORETREE_SET::rank,     FORETREE_SET::noise};

}  // namespace foretree
