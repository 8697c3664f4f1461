// The product of quantized inputs and weights that an instruction set takes. Each kind provides:
//   multiply      sets up to int_rows rows of one panel's results
//   multiplies    whether it takes this many rows and this group; the base set takes the rest
//   ProductUnit   what a thread must hold while it multiplies
#pragma once
#ifdef FORETREE_AMX
#include "compute/amx_product.h"
#else
#include "compute/int_product.h"
#endif
