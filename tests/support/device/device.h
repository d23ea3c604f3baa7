#pragma once
#include <ATen/core/Tensor.h>

constexpr auto kSimulated = c10::DeviceType::PrivateUse1;

c10::Allocator* device_allocator();
void resize_storage(const c10::Storage& storage, size_t nbytes);
// The current stream of the tensor's device reads or writes it.
void use(const at::Tensor& tensor, bool writes);
void record_stream(const c10::DataPtr& memory, c10::Stream stream);
// The host waits for the current stream of a device.
void wait_for(c10::Device device, const std::string& why);
// Later work on the current stream of `second` follows that of `first`.
void order(c10::Device first, c10::Device second);
bool is_pinned(const void* address);
// `pinned` was just written by a copy that did not block. It holds rubbish until somebody has waited for that copy.
void hold_back(const at::Tensor& pinned, c10::Device source);
void deliver_copies_known_to(c10::Device device);
