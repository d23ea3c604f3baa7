// Every operation runs its CPU kernel on the device's memory, under CUDA's rules for devices and waits.
#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <set>

#include "device.h"

using namespace at;

namespace {
Tensor like(const Tensor& tensor, Storage storage, DispatchKey key) {
  auto result = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return result;
}

template <typename Move>
Tensor moved_sparse(const Tensor& tensor, Move move) {
  auto values = move(tensor._values());
  auto options = values.options().layout(kSparse);
  return _sparse_coo_tensor_unsafe(move(tensor._indices()), values, tensor.sizes(), options, tensor.is_coalesced());
}

// A CPU tensor on the same memory.
Tensor lent(const Tensor& tensor, bool writes) {
  if (tensor.is_cpu()) return tensor;
  if (tensor.is_sparse()) return moved_sparse(tensor, [&](const Tensor& part) { return lent(part, writes); });
  use(tensor, writes);
  DataPtr memory(const_cast<void*>(tensor.storage().data()), kCPU);
  auto result = like(
      tensor, Storage({}, tensor.storage().nbytes(), std::move(memory), c10::GetCPUAllocator(), true), DispatchKey::CPU);
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

// A kernel's result, on the current device.
Tensor taken(const Tensor& result) {
  if (!result.defined()) return result;
  if (result.is_sparse()) return moved_sparse(result, taken);
  auto tensor = like(result, Storage({}, result.storage().nbytes(), device_allocator(), true), DispatchKey::PrivateUse1);
  if (result.numel()) memcpy(tensor.storage().mutable_data(), result.storage().data(), result.storage().nbytes());
  use(tensor, true);
  return tensor;
}

const Tensor& give_size(const Tensor& tensor, IntArrayRef size, std::optional<MemoryFormat> format = {}) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  auto nbytes = at::detail::computeStorageNbytes(size, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (nbytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), nbytes);
  return tensor;
}

// A kernel may have given an `out` argument new memory.
void take_back(const Tensor& tensor, const Tensor& written) {
  if (tensor.is_sparse()) {
    auto result = taken(written);
    auto sparse = static_cast<SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
    sparse->raw_resize_(result.sparse_dim(), result.dense_dim(), result.sizes());
    sparse->set_indices_and_values_unsafe(result._indices(), result._values());
    sparse->set_coalesced(result.is_coalesced());
  } else if (written.sizes() != tensor.sizes() || written.storage().data() != tensor.storage().data()) {
    lent(give_size(tensor, written.sizes()), true).copy_(written.clone());
  }
}

template <typename Change>
IValue each_tensor(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, each_tensor(list.get(i), change));
  return list;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto& name = schema.name();
  auto count = schema.arguments().size();
  bool indexes = name == "aten::index" || name.find("index_put") != name.npos;
  bool waits = name == "aten::_coalesce" || op.hasTag(Tag::data_dependent_output) ||
      (op.hasTag(Tag::dynamic_output_shape) && !indexes);
  // Only elementwise kernels take a CPU scalar.
  bool takes_scalars = !name.starts_with("aten::_fused") && !name.starts_with("aten::_amp") && name != "aten::cat";
  std::optional<Device> device;
  auto place = [&](Device found) {
    TORCH_CHECK(device.value_or(found) == found, name, " expected one device, and got ", *device, " and ", found);
    device = found;
  };
  AutoDispatchBelowADInplaceOrView below;
  std::vector<std::pair<Tensor, Tensor>> loans, written;
  for (size_t i = 0; i < count; ++i) {
    auto& value = torch::jit::peek(*stack, i, count);
    auto alias = schema.arguments()[i].alias_info();
    bool writes = alias && alias->isWrite(), is_index = indexes && value.isList();
    if (value.isDevice()) {
      place(value.toDevice());
      value = Device(kCPU);
    }
    value = each_tensor(value, [&](const Tensor& tensor) {
      waits |= is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool);
      if (!tensor.is_cpu() || !(is_index || (takes_scalars && !tensor.dim() && !writes))) place(tensor.device());
      loans.emplace_back(tensor, lent(tensor, writes));
      if (writes) written.push_back(loans.back());
      return loans.back().second;
    });
  }
  c10::OptionalDeviceGuard guard(device);
  op.callBoxed(stack);
  for (auto& [tensor, loan] : written) take_back(tensor, loan);
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result)
    *result = each_tensor(*result, [&](const Tensor& tensor) {
      for (auto& [original, loan] : loans)
        if (loan.is_same(tensor)) return original;
      return taken(tensor);
    });
  if (waits) wait_for(*device, name);
}

void run_sparse(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // Their kernels only handle a sparse tensor's two dense ones, on whichever device.
  static const std::set<std::string> structural{
      "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_indices", "_values", "indices",
      "values", "sparse_dim", "dense_dim", "_nnz", "is_coalesced", "_coalesced_", "empty", "empty_like", "clone",
      "copy_", "copy_sparse_to_sparse_", "resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_", "zero_"};
  if (!structural.count(op.schema().name().substr(strlen("aten::")))) return run_on_host(op, stack);
  c10::OptionalDeviceGuard guard;
  for (auto& value : torch::jit::last(stack, op.schema().arguments().size()))
    if (auto device = value.isTensor() ? value.toTensor().device() : value.isDevice() ? value.toDevice() : kCPU;
        !device.is_cpu())
      guard.reset_device(device);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::SparseCPU), stack);
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  AutoDispatchBelowADInplaceOrView below;
  if (source.is_cpu()) deliver_copies_known_to(target.device());
  bool peers = !source.is_cpu() && !target.is_cpu();
  auto values = lent(source, false);
  if (peers) order(source.device(), target.device());
  lent(target, true).copy_(values);
  if (peers)
    order(target.device(), source.device());
  else if (source.is_cpu() && !non_blocking)
    wait_for(target.device(), "a blocking copy to the device");
  else if (target.is_cpu() && non_blocking && is_pinned(target.storage().data()) && target.is_contiguous())
    hold_back(target, source.device());
  else if (target.is_cpu())
    wait_for(source.device(), "a copy to the host");
  return target;
}

using Type = std::optional<ScalarType>;
using Place = std::optional<Device>;
constexpr DispatchKeySet kKeys(DispatchKey::PrivateUse1);

Tensor allocate(IntArrayRef size, Type type, std::optional<Layout>, Place device, std::optional<bool>,
                std::optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, device_allocator(), kKeys, dtype_or_default(type), format);
}

Tensor allocate_strided(IntArrayRef size, IntArrayRef stride, Type type, std::optional<Layout>, Place device,
                        std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kKeys, dtype_or_default(type));
}

void run_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
auto boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}
}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", allocate);
  m.impl("empty_strided", allocate_strided);
  m.impl("resize_", give_size);
  m.impl("_copy_from", copy_from);
  m.impl("record_stream", [](Tensor& tensor, Stream stream) { record_stream(tensor.storage().data_ptr(), stream); });
  m.impl("_has_compatible_shallow_copy_type",
         [](const Tensor& first, const Tensor& second) { return first.layout() == second.layout(); });
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
                    "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"})
    m.impl(name, boxed<run_view>());
  // These have a default for other devices, which fails or is slow.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    m.impl(name, boxed<run_on_host>());
}
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(boxed<run_on_host>()); }
TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, m) {
  for (auto& name : c10::Dispatcher::singleton().getAllOpNamesForDispatchKey(DispatchKey::SparseCPU))
    if (name.getNamespace() == "aten") m.impl(toString(name).c_str(), boxed<run_sparse>());
}

// Autocast follows CUDA's lists.
namespace {
using autocast::CastPolicy;

template <CastPolicy policy>
void run_autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard plain(DispatchKey::AutocastPrivateUse1);
  auto type = policy == CastPolicy::fp32 ? kFloat : autocast::get_autocast_dtype(kSimulated);
  auto change_arguments = [&](auto change) {
    for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value)
      *value = each_tensor(*value, change);
  };
  if (policy == CastPolicy::promote)
    change_arguments([&](const Tensor& tensor) { return type = autocast::prioritize(type, tensor, kSimulated), tensor; });
  change_arguments([&](const Tensor& tensor) { return autocast::cached_cast(type, tensor, kSimulated); });
  op.callBoxed(stack);
}
}  // namespace

#define NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  for (auto name : {AT_FORALL_LOWER_PRECISION_FP(NAME)}) m.impl(name, boxed<run_autocast<CastPolicy::lower_precision_fp>>());
  for (auto name : {AT_FORALL_FP32(NAME) AT_FORALL_FP32_SET_OPT_DTYPE(NAME)}) m.impl(name, boxed<run_autocast<CastPolicy::fp32>>());
  for (auto name : {AT_FORALL_PROMOTE(NAME)}) m.impl(name, boxed<run_autocast<CastPolicy::promote>>());
}
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
