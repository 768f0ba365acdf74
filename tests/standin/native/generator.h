// The device's random generator. From one seed it draws other numbers than the CPU's does.
#pragma once
#include <ATen/CPUGeneratorImpl.h>

#include "memory.h"

namespace standin {

struct Generator final : c10::GeneratorImpl {
  static constexpr uint64_t kSalt = 0x5bd1e995;
  at::Generator engine;
  // As in CUDA's generator, setting the state tells cuDNN to seed its dropout anew.
  bool reseeds_cudnn = true;

  explicit Generator(
      at::Generator engine = at::detail::createCPUGenerator(c10::default_rng_seed_val ^ kSalt))
      : GeneratorImpl(kDevice, kCuda), engine(std::move(engine)) {}

  void set_current_seed(uint64_t seed) override {
    engine.set_current_seed(seed ^ kSalt);
    reseeds_cudnn = true;
  }
  void set_state(const c10::TensorImpl& state) override {
    engine.unsafeGetGeneratorImpl()->set_state(state);
    reseeds_cudnn = true;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return engine.unsafeGetGeneratorImpl()->get_state();
  }
  // Another generator on the same state, with a `reseeds_cudnn` of its own.
  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(engine);
  }
  uint64_t current_seed() const override { return engine.current_seed() ^ kSalt; }
  uint64_t seed() override { return engine.seed() ^ kSalt; }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  Generator* clone_impl() const override { return new Generator(engine.clone()); }
};

const at::Generator& default_generator() {
  static auto generator = at::make_generator<Generator>();
  return generator;
}

Generator& implementation_of(const at::Generator& generator) {
  return *static_cast<Generator*>(generator.unsafeGetGeneratorImpl());
}

// An op such as native_dropout takes no generator, and its CPU kernel uses the CPU's. While this
// lives, that one has the state of the device's.
struct LentState {
  LentState() { swap(); }
  ~LentState() { swap(); }

  static void swap() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    at::Generator& device = implementation_of(default_generator()).engine;
    auto state = cpu.get_state();
    cpu.set_state(device.get_state());
    device.set_state(state);
  }
};

}  // namespace standin
