// One call of an operator: its backend, and the copies that bring tensors into the form that the
// backend was promised, on its device. A tensor that has that form already is passed as it is.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/entry.hpp"
#include "runtime/tensor.hpp"
#include "runtime/workspace.hpp"

namespace pyops {

// The forms of image.hpp that an argument may be asked to have.
enum class Form { any, linear, flat };

// What a call does with the elements of its tensors, which decides the types that a device takes.
enum class Use { stores, moves, computes };

class Call {
 public:
  using Tensors = std::span<const Tensor>;

  // Checks pointers, devices, overlap, and that the device has the types. Absent tensors are passed
  // over, here and below.
  Call(const pyops_context* context, Tensors arguments, Tensors results, Use use = Use::moves);
  Call(const Call&) = delete;

  bool is_resident(const Tensor& tensor) const { return tensor.device.type == device_.type; }
  int64_t spare_bytes() const { return context_->spare_bytes; }  // See Context.

  // Arguments. `copy` always makes one; the others do so only if they must.
  Tensor copy(const Tensor& argument, DType dtype, Order order);
  Array array(const Tensor& argument, DType dtype);
  Image image(const Tensor& argument, DType dtype, Form form, std::optional<Order> order = {});

  // Results, as dense tensors. A stand-in is copied to the caller's tensor by run().
  Tensor result(const Tensor& tensor, DType dtype, Order order = Order::channels_first);
  Array result_array(const Tensor& tensor, DType dtype);
  Image result_image(const Tensor& tensor, DType dtype, Order order);
  // A gradient with the broadcast `shape`, which run() sums back to the tensor's own.
  Tensor result_summed(const Tensor& tensor, DType dtype, const Dims& shape, Order order);

  // A dense temporary, which lasts as long as the call.
  Tensor allocate(const char* name, DType dtype, const Dims& shape, Order order);

  template <class Request>
  void run(const Request& request) {
    run_part(request);
    deliver();
  }

  // The two halves of run(), for a call that takes several requests.
  template <class Request>
  void run_part(const Request& request) {
    submit(*context_, request);
  }
  void deliver();

  // Results that need no operator.
  void clear(Tensors results);
  void run_copy(const Tensor& argument, const Tensor& result);

  // Copies, converts or sums at once, between any of the host and the device.
  void assign(const Tensor& source, const Tensor& destination);

 private:
  struct Delivery {
    Tensor source, destination;
  };

  // Whether a tensor serves as a dense one without a copy.
  bool is_ready(const Tensor& tensor, DType dtype, Order order) const {
    return is_resident(tensor) && tensor.dtype == dtype && tensor.is_dense(order);
  }
  void cross_over(const Tensor& source, const Tensor& destination);

  std::optional<Session> context_;
  pyops_device device_;
  const char* cpu_isa_;
  bool visiting_ = false;  // whether host tensors are being copied to another device
  std::vector<Workspace<char>> workspaces_;
  std::vector<Delivery> deliveries_;  // the last one goes first
};

}  // namespace pyops
