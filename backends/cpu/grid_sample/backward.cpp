#include "cpu/grid_sample/gradients.hpp"
#include "cpu/operators.hpp"

namespace pyops::cpu {

void run(const Context& context, const GridSampleBackward& request) {
  if (request.grad_grid) grid::grid_gradient(context, request);
  if (request.grad_input) grid::input_gradient(context, request);
}

}  // namespace pyops::cpu
