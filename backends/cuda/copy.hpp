// Changes of layout, for operators that repack their arguments.
#pragma once

#include "runtime/backend.hpp"

namespace pyops::cuda {

// Copies dense (batch, rows, columns) to dense (batch, columns, rows). The dtypes may differ.
void transpose(const Context& context, const Array& source, const Array& destination, int64_t batch,
               int64_t rows, int64_t columns);

}  // namespace pyops::cuda
