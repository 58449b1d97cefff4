#include "cpu/ops/grid_sample/gradients.hpp"
#include "cpu/ops/grid_sample/locate.hpp"
#include "cpu/runtime/operators.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu {

void run(const Context& context, const GridSampleBackward& request) {
  const int64_t tiles = request.input.batch * grid::Tiling(request).per_grid;
  const Workspace<Range> table(context, request.grad_input ? tiles : 0);
  grid::Reaches reaches{table.get()};
  if (request.grad_grid) grid::grid_gradient(context, request, reaches);
  if (request.grad_input) grid::input_gradient(context, request, reaches);
}

}  // namespace pyops::cpu
