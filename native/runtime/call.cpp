#include "runtime/call.hpp"

#include "runtime/loader.hpp"
#include "runtime/loops.hpp"
#include "runtime/overlap.hpp"

namespace pyops {
namespace {

void check_placement(const Tensor& tensor, const pyops_context& context) {
  const pyops_context home = resolve(nullptr, tensor.device);
  require(home.backend == PYOPS_BACKEND_CPU ||
              (home.backend == context.backend && home.device == context.device),
          tensor.name, " is on ", backend_name(home.backend), ":", home.device,
          ", but the call runs on ", backend_name(context.backend), ":", context.device);
  if (tensor.empty()) return;
  require(tensor.data, tensor.name, " has null data");
  const int alignment = size_of(tensor.dtype) / (is_complex(tensor.dtype) ? 2 : 1);
  require(reinterpret_cast<std::uintptr_t>(tensor.data) % alignment == 0, tensor.name,
          " must be aligned to ", alignment, " bytes");
}

bool has_elements(const Tensor& tensor) { return tensor && !tensor.empty(); }

void check_overlap(const Tensor& result, Call::Tensors arguments, Call::Tensors results) {
  require(!overlaps_itself(result), result.name, " must not overlap itself, got strides ",
          result.strides, " for shape ", result.shape);
  for (Call::Tensors tensors : {arguments, results}) {
    for (const Tensor& other : tensors) {
      if (&other == &result || !has_elements(other) || other.device.type != result.device.type)
        continue;
      require(!overlap(result, other), result.name, " must not overlap ", other.name);
    }
  }
}

// Copies, or sums over the axes on which the destination is shorter, within one device.
void assign_on(const Context& context, const Tensor& source, const Tensor& destination) {
  Loop kept[PYOPS_MAX_RANK], summed[PYOPS_MAX_RANK];
  std::size_t keeps = 0, sums = 0;
  for (int axis = 0; axis < source.rank(); ++axis) {
    if (source.shape[axis] == destination.shape[axis]) {
      kept[keeps++] = {source.shape[axis], source.strides[axis], destination.strides[axis]};
    } else {
      summed[sums++] = {source.shape[axis], source.strides[axis], 0};
    }
  }
  const Copy copy{{source.data, source.dtype},
                  {destination.data, destination.dtype},
                  make_loops({kept, keeps})};
  if (sums == 0) return submit(context, copy);
  submit(context, Sum{copy, make_loops({summed, sums})});
}

// The first device among the tensors that is not the host.
pyops_device home_of(Call::Tensors arguments, Call::Tensors results) {
  for (Call::Tensors tensors : {arguments, results}) {
    for (const Tensor& tensor : tensors) {
      if (tensor && tensor.device.type != PYOPS_DEVICE_CPU) return tensor.device;
    }
  }
  return {PYOPS_DEVICE_CPU, 0};
}

// A call aims to hold no more workspace than this, and the allowance of each of its tensors.
constexpr int64_t kBaseAllowance = 56'000'000;

// Twice the tensor's size in float32, and its own size again if it must first reach the device.
int64_t allowance(const Tensor& tensor, bool resident) {
  const int64_t numbers = tensor.shape.product() * (is_complex(tensor.dtype) ? 2 : 1);
  return 2 * numbers * size_of(DType::f32) + (resident ? 0 : tensor.bytes());
}

bool has_form(const Image& image, Form form, std::optional<Order> order) {
  if (form == Form::any) return true;
  if (image.stride[0] != 1 && !image.channels_last()) return false;
  if (form == Form::linear) return true;
  const bool flat = image.stride[1] == image.stride[0] * image.size[0] &&
                    image.stride[2] == image.stride[1] * image.size[1];
  if (!flat || !order) return flat;
  if (image.pixels() == 1) return image.channel_stride == 1;
  return image.channels_last() == (order == Order::channels_last);
}

}  // namespace

Call::Call(const pyops_context* given, Tensors arguments, Tensors results, Use use) {
  const pyops_context context = resolve(given, home_of(arguments, results));
  device_ = device_of(context);
  cpu_isa_ = context.cpu_isa;
  int64_t allowed = kBaseAllowance;
  for (Tensors tensors : {arguments, results}) {
    for (const Tensor& tensor : tensors) {
      if (!tensor) continue;
      check_placement(tensor, context);
      visiting_ |= !is_resident(tensor);
      allowed += allowance(tensor, is_resident(tensor));
    }
  }
  for (const Tensor& result : results) {
    if (has_elements(result)) check_overlap(result, arguments, results);
  }
  context_.emplace(open_context(context));
  context_->spare_bytes = allowed;
  if (use == Use::stores || !context_->backend->Entry<Admit>::serve) return;
  for (Tensors tensors : {arguments, results}) {
    for (const Tensor& tensor : tensors) {
      if (tensor) submit(*context_, Admit{tensor.name, tensor.dtype, use == Use::computes});
    }
  }
}

Tensor Call::allocate(const char* name, DType dtype, const Dims& shape, Order order) {
  Tensor tensor = Tensor::dense(name, dtype, shape, order);
  tensor.data = workspaces_.emplace_back(*context_, tensor.bytes(), !visiting_).get();
  tensor.device = device_;
  return tensor;
}

Tensor Call::copy(const Tensor& argument, DType dtype, Order order) {
  const Tensor copy = allocate(argument.name, dtype, argument.shape, order);
  assign(argument, copy);
  return copy;
}

Array Call::array(const Tensor& argument, DType dtype) {
  if (!argument) return {};
  const bool usable = is_ready(argument, dtype, Order::channels_first);
  return {usable ? argument.data : copy(argument, dtype, Order::channels_first).data, dtype};
}

Image Call::image(const Tensor& argument, DType dtype, Form form, std::optional<Order> order) {
  const Image image = argument.image();
  if (is_resident(argument) && argument.dtype == dtype && has_form(image, form, order))
    return image;
  return copy(argument, dtype, order.value_or(argument.order())).image();
}

Tensor Call::result(const Tensor& tensor, DType dtype, Order order) {
  if (!tensor || is_ready(tensor, dtype, order)) return tensor;
  deliveries_.push_back({allocate(tensor.name, dtype, tensor.shape, order), tensor});
  return deliveries_.back().source;
}

Array Call::result_array(const Tensor& tensor, DType dtype) {
  return {result(tensor, dtype).data, dtype};
}

Image Call::result_image(const Tensor& tensor, DType dtype, Order order) {
  return tensor ? result(tensor, dtype, order).image() : Image{};
}

Tensor Call::result_summed(const Tensor& tensor, DType dtype, const Dims& shape, Order order) {
  if (!tensor || tensor.shape == shape) return result(tensor, dtype, order);
  const Tensor total = result(tensor, dtype, tensor.order());
  deliveries_.push_back({allocate(tensor.name, dtype, shape, order), total});
  return deliveries_.back().source;
}

void Call::clear(Tensors results) {
  for (const Tensor& tensor : results) {
    if (!has_elements(tensor)) continue;
    run(Clear{result(tensor, tensor.dtype, tensor.order()).data,
              static_cast<std::size_t>(tensor.bytes())});
  }
}

void Call::assign(const Tensor& source, const Tensor& destination) {
  if (destination.empty()) return;
  if (is_resident(source) && is_resident(destination))
    return assign_on(*context_, source, destination);
  cross_over(source, destination);
}

void Call::run_copy(const Tensor& argument, const Tensor& tensor) {
  if (tensor.empty()) return;
  const Order order = argument.order();
  assign_on(*context_, is_resident(argument) ? argument : copy(argument, argument.dtype, order),
            result(tensor, tensor.dtype, order));
  deliver();
}

// Only dense blocks travel between host and device. Gaps are closed and dtypes converted on the
// host. The order is changed on the device.
void Call::cross_over(const Tensor& source, const Tensor& destination) {
  const bool upload = !is_resident(source);
  const Tensor& host = upload ? source : destination;
  const Tensor& other = upload ? destination : source;
  const Order order = host.order();
  if (!host.is_dense(order) || host.dtype != other.dtype) {
    const Context cpu{&load_backend(PYOPS_BACKEND_CPU, cpu_isa_)};
    Tensor packed = Tensor::dense(host.name, other.dtype, host.shape, order);
    const Workspace<char> memory(cpu, packed.bytes());
    packed.data = memory.get(), packed.device = host.device;
    if (upload) {
      assign_on(cpu, source, packed);
      cross_over(packed, destination);
    } else {
      cross_over(source, packed);
      assign_on(cpu, packed, destination);
    }
  } else if (is_resident(other) && other.is_dense(order)) {
    submit(*context_,
           Transfer{source.data, destination.data, static_cast<std::size_t>(host.bytes()), upload});
  } else {
    const Tensor twin = allocate(host.name, host.dtype, host.shape, order);
    assign(source, twin);
    assign(twin, destination);
    workspaces_.pop_back();
  }
}

void Call::deliver() {
  for (; !deliveries_.empty(); deliveries_.pop_back()) {
    assign(deliveries_.back().source, deliveries_.back().destination);
  }
}

}  // namespace pyops
