// The device's memory. It is the host's, counted and limited as a GPU's is.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <cstring>

namespace standin {

const c10::Device kDevice(c10::kCUDA, 0);
const c10::DispatchKeySet kCuda(c10::DispatchKey::CUDA);

std::atomic<long> allocated{0}, peak{0}, capacity{80L << 30};
bool has_float64 = true;

struct Block {
  c10::DataPtr host;
  long size;
};

// Makes memory of the host the device's.
c10::DataPtr adopt(c10::DataPtr host, long size) {
  TORCH_CHECK_WITH(OutOfMemoryError, allocated + size <= capacity,
                   "CUDA out of memory. Tried to allocate ", size, " bytes.");
  peak = std::max(peak.load(), allocated += size);
  auto release = [](void* context) {
    auto* block = static_cast<Block*>(context);
    allocated -= block->size;
    delete block;
  };
  void* data = host.get();
  return {data, new Block{std::move(host), size}, release, kDevice};
}

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    return adopt(c10::GetCPUAllocator()->allocate(size), size);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} memory;

// For the tensors of zeros that autograd makes, which have a shape and no memory.
struct NoMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t) override { return {nullptr, kDevice}; }
  void copy_data(void*, const void*, size_t) const override {}
} no_memory;

c10::ScalarType supported(c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(has_float64 || (dtype != at::kDouble && dtype != at::kComplexDouble),
                   "Cannot convert a Tensor to float64 dtype as this device doesn't support it.");
  return dtype;
}

using Dtype = std::optional<c10::ScalarType>;
using Layout = std::optional<c10::Layout>;
using Device = std::optional<c10::Device>;
using IsPinned = std::optional<bool>;

at::Tensor empty(c10::IntArrayRef size, Dtype dtype, Layout, Device, IsPinned,
                 std::optional<c10::MemoryFormat> format) {
  auto kind = supported(c10::dtype_or_default(dtype));
  return at::detail::empty_generic(size, &memory, kCuda, kind, format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Dtype dtype, Layout,
                         Device, IsPinned) {
  auto kind = supported(c10::dtype_or_default(dtype));
  return at::detail::empty_strided_generic(size, stride, &memory, kCuda, kind);
}

at::Tensor zero_tensor(c10::IntArrayRef size, Dtype dtype, Layout, Device, IsPinned) {
  auto keys = kCuda | c10::DispatchKeySet(c10::DispatchKey::ZeroTensor);
  return at::detail::empty_generic(size, &no_memory, keys, c10::dtype_or_default(dtype), {});
}

}  // namespace standin
