// Shows the operands of one op to a CPU kernel, and brings its results back to the device.
#pragma once
#include <ATen/ops/zeros.h>

#include "memory.h"

namespace standin {

// A tensor on `storage` that is laid out as `like` is.
at::Tensor laid_over(c10::Storage storage, c10::DispatchKey key, const at::Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

class Crossing {
 public:
  // On the same memory. Operands that share a storage still do, since kernels test for overlap.
  c10::Storage to_host(const c10::Storage& storage) {
    for (auto& [device, host] : storages)
      if (device.is_alias_of(storage)) return host;
    c10::DataPtr borrowed(storage.mutable_data(), c10::kCPU);
    c10::Storage host({}, storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true);
    return storages.emplace_back(storage, host).second;
  }

  at::Tensor to_host(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cuda()) return tensor;
    if (tensor._is_zerotensor())
      return at::zeros(tensor.sizes(), tensor.options().device(c10::kCPU));
    for (auto& [device, host] : tensors)
      if (device.is_same(tensor)) return host;
    auto host = laid_over(to_host(tensor.storage()), c10::DispatchKey::CPU, tensor);
    return tensors.emplace_back(tensor, host).second;
  }

  at::Tensor to_device(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [device, host] : tensors)
      if (host.is_same(tensor)) return device;
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.has_storage(), "The stand-in has only dense tensors");
    supported(tensor.scalar_type());
    return laid_over(to_device(tensor.storage()), c10::DispatchKey::CUDA, tensor);
  }

  // A kernel may have resized an operand, or given it another storage.
  void follow_changes() {
    for (auto& [device, host] : storages) {
      if (device.data() == host.data()) continue;
      auto moved = host.set_data_ptr(c10::DataPtr(nullptr, c10::kCPU));
      device.set_data_ptr_noswap(adopt(std::move(moved), host.nbytes()));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors) {
      auto* tensor = device.unsafeGetTensorImpl();
      if (auto storage = to_device(host.storage()); !storage.is_alias_of(device.storage()))
        tensor->set_storage_keep_dtype(storage);
      bool is_reshaped = device.sizes() != host.sizes() || device.strides() != host.strides();
      if (is_reshaped || device.storage_offset() != host.storage_offset())
        tensor->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

 private:
  c10::Storage to_device(const c10::Storage& storage) {
    for (auto& [device, host] : storages)
      if (host.is_alias_of(storage)) return device;
    c10::Storage device({}, storage.nbytes(), &memory, true);
    if (storage.nbytes()) std::memcpy(device.mutable_data(), storage.data(), storage.nbytes());
    return storages.emplace_back(device, storage).first;
  }

  // Pairs of the device's and the host's.
  std::vector<std::pair<c10::Storage, c10::Storage>> storages;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors;
};

}  // namespace standin
