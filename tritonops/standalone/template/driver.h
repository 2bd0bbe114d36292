// The CUDA driver, loaded at its first use. So building needs only cuda.h, and a missing driver is an error like another.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#ifndef DRIVER_LIBRARY
#define DRIVER_LIBRARY "libcuda.so.1"
#endif

// Calls a function of the driver, and throws if it fails. cuda.h renames many, as cuMemAlloc to cuMemAlloc_v2.
#define CUDA(function, ...) driver::check(#function, DRIVER(function)(__VA_ARGS__))
#define DRIVER(function) DRIVER_SYMBOL(function)
#define DRIVER_SYMBOL(symbol) ([] { static auto found = driver::find<decltype(&symbol)>(#symbol); return found; }())

namespace driver {

template <class Function>
Function find(const char* name) {
  void* library = dlopen(DRIVER_LIBRARY, RTLD_NOW);
  if (!library) throw std::runtime_error(std::string("cannot load NVIDIA's driver: ") + dlerror());
  void* function = dlsym(library, name);
  if (!function) throw std::runtime_error(std::string("NVIDIA's driver is too old: it has no ") + name);
  return reinterpret_cast<Function>(function);
}

inline void check(const char* name, CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  DRIVER(cuGetErrorString)(result, &text);
  throw std::runtime_error(std::string(name) + " failed: " + (text ? text : "unknown error"));
}

// Device memory that is freed with its owner.
class Allocation {
 public:
  explicit Allocation(size_t bytes) : free_(DRIVER(cuMemFree)) { CUDA(cuMemAlloc, &address_, std::max<size_t>(bytes, 1)); }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { free_(address_); }
  operator CUdeviceptr() const { return address_; }

 private:
  CUresult (*free_)(CUdeviceptr);
  CUdeviceptr address_ = 0;
};

}  // namespace driver
