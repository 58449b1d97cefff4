#include "runtime/call.hpp"

using namespace pyops;

pyops_status pyops_copy(const pyops_context* context, const pyops_tensor* source_in,
                        const pyops_tensor* destination_in) {
  return guarded("copy", [&] {
    const Tensor source = Tensor::required("source", source_in);
    const Tensor destination = Tensor::required("destination", destination_in);
    destination.expect_like(source);
    Call(context, {&source, 1}, {&destination, 1}, Use::stores).assign(source, destination);
  });
}
