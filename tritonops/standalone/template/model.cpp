// Runs the launches that plan.h lists. This file is the same for every model.
#include "model.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "driver.h"

// Puts a file into this library, as an array of that name.
#define EMBED(name, file)                                                                         \
  asm(".pushsection .rodata\n.balign 64\n" #name ":\n.incbin \"" file "\"\n.byte 0\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const char name[];

namespace {

// A kernel's parameter is a number's BITS, a tensor MAP, or an offset into one of the regions of memory that follow.
// Each input and each output is a region of its own, from INPUT on.
enum : int { BITS, MAP, WEIGHTS, STAGING, ARENA, INPUT };

struct Parameter {
  int region;
  uint64_t value;
};
[[maybe_unused]] constexpr Parameter NEXT_MAP = {MAP, 0};

struct Extent {
  size_t stored, size;
};

struct Kernel {
  const char* cubin;
  const char* name;
  unsigned threads, shared_bytes;
  bool overlaps;  // It may start before the kernel ahead of it ends, and waits for that one itself.
};

// A straight line of launches.
class Line {
 public:
  using Sizes = std::initializer_list<cuuint64_t>;

  // Adds the tensor map that the next NEXT_MAP stands for.
  void describe(Parameter base, int type, int swizzle, int fill, Sizes sizes, Sizes strides,
                std::initializer_list<cuuint32_t> box) {
    maps_.push_back({{}, base, type, swizzle, fill, sizes, strides, box});
  }
  void launch(int kernel, std::array<unsigned, 3> grid, std::initializer_list<Parameter> parameters);
  // Gives every parameter that points into a region from `first` on its address.
  void bind(const std::vector<CUdeviceptr>& regions, int first);
  void run(const std::vector<CUfunction>& functions, CUstream stream);

 private:
  struct Map {
    alignas(128) CUtensorMap encoded;
    Parameter base;
    int type, swizzle, fill;
    std::vector<cuuint64_t> sizes, strides;
    std::vector<cuuint32_t> box;
  };
  struct Launch {
    int kernel;
    std::array<unsigned, 3> grid;
    std::vector<void*> parameters;
  };
  struct Pointer {
    Parameter place;
    uint64_t* value;
  };

  // The launches point into these two, whose elements never move.
  std::deque<Map> maps_;
  std::deque<uint64_t> values_;
  size_t maps_taken_ = 0;
  std::vector<Pointer> pointers_;
  std::vector<Launch> launches_;
};

}  // namespace

#include "plan.h"

void Line::launch(int kernel, std::array<unsigned, 3> grid, std::initializer_list<Parameter> parameters) {
  Launch& launch = launches_.emplace_back(Launch{kernel, grid, {}});
  for (Parameter parameter : parameters) {
    if (parameter.region == MAP) {
      launch.parameters.push_back(&maps_[maps_taken_++].encoded);
      continue;
    }
    launch.parameters.push_back(&values_.emplace_back(parameter.value));
    if (parameter.region != BITS) pointers_.push_back({parameter, &values_.back()});
  }
}

void Line::bind(const std::vector<CUdeviceptr>& regions, int first) {
  auto is_due = [&](Parameter place) { return place.region >= first && size_t(place.region) < regions.size(); };
  for (auto [place, value] : pointers_) {
    if (is_due(place)) *value = regions[place.region] + place.value;
  }
  for (Map& map : maps_) {
    if (!is_due(map.base)) continue;
    const cuuint32_t steps[] = {1, 1, 1, 1, 1};
    CUDA(cuTensorMapEncodeTiled, &map.encoded, CUtensorMapDataType(map.type), map.sizes.size(),
         reinterpret_cast<void*>(regions[map.base.region] + map.base.value), map.sizes.data(), map.strides.data() + 1,
         map.box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CUtensorMapSwizzle(map.swizzle),
         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CUtensorMapFloatOOBfill(map.fill));
  }
}

void Line::run(const std::vector<CUfunction>& functions, CUstream stream) {
  CUlaunchAttribute overlap = {};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  for (auto& [number, grid, parameters] : launches_) {
    const Kernel& kernel = KERNELS[number];
    CUlaunchConfig config = {grid[0], grid[1], grid[2], kernel.threads, 1, 1, kernel.shared_bytes, stream, &overlap,
                             kernel.overlaps};
    CUDA(cuLaunchKernelEx, &config, functions[number], parameters.data(), nullptr);
  }
}

namespace {

thread_local std::string last_error;

struct Closing {
  void operator()(FILE* file) const { fclose(file); }
};

// Returns the stored part of WEIGHTS, and after it that of STAGING.
std::vector<char> read_weights(const char* path) {
  if (!path) throw std::runtime_error("the path of the weights is NULL");
  const std::string name = std::string("'") + path + "'";
  std::unique_ptr<FILE, Closing> file(fopen(path, "rb"));
  if (!file) throw std::runtime_error("cannot read " + name + ": " + strerror(errno));
  char header[sizeof WEIGHTS_HEADER - 1];
  std::vector<char> content(WEIGHTS_EXTENT.stored + STAGING_EXTENT.stored + 1);
  size_t count = fread(header, 1, sizeof header, file.get()), wanted = sizeof header + content.size() - 1;
  if (memcmp(header, WEIGHTS_HEADER, count)) throw std::runtime_error(name + " does not hold this model's weights");
  count += fread(content.data(), 1, content.size(), file.get());
  if (ferror(file.get())) throw std::runtime_error("cannot read " + name + ": " + strerror(errno));
  if (count != wanted) {
    throw std::runtime_error(name + " must have " + std::to_string(wanted) + " bytes, but has " +
                             (count < wanted ? std::to_string(count) : "more"));
  }
  return content;
}

CUcontext usable_context() {
  CUcontext context;
  CUdevice device;
  int major, minor;
  CUDA(cuInit, 0);
  CUDA(cuCtxGetCurrent, &context);
  context ? CUDA(cuCtxGetDevice, &device) : CUDA(cuDeviceGet, &device, 0);
  CUDA(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  CUDA(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  if (10 * major + minor != CAPABILITY) {
    throw std::runtime_error("this program was emitted for sm_" + std::to_string(CAPABILITY) + ", but the GPU is sm_" +
                             std::to_string(10 * major + minor));
  }
  if (!context) {
    CUDA(cuDevicePrimaryCtxRetain, &context, device);
    CUDA(cuCtxSetCurrent, context);
  }
  return context;
}

// Makes a context current while it lives.
class Entered {
 public:
  explicit Entered(CUcontext context) : context_(context) {
    CUDA(cuCtxGetCurrent, &outer_);
    if (outer_ != context_) CUDA(cuCtxSetCurrent, context_);
  }
  ~Entered() {
    if (outer_ != context_) DRIVER(cuCtxSetCurrent)(outer_);
  }

 private:
  CUcontext context_, outer_;
};

struct Unloading {
  void operator()(CUmodule module) const { DRIVER(cuModuleUnload)(module); }
};

template <class Work>
bool succeeds(Work work) {
  try {
    work();
    return true;
  } catch (const std::exception& error) {
    last_error = error.what();
    return false;
  }
}

const ModelTensor* item(const std::vector<ModelTensor>& tensors, int index) {
  return index >= 0 && size_t(index) < tensors.size() ? &tensors[index] : nullptr;
}

}  // namespace

struct Model {
  CUcontext context = usable_context();
  driver::Allocation weights{WEIGHTS_EXTENT.size}, arena{ARENA_EXTENT.size};
  std::vector<std::unique_ptr<CUmod_st, Unloading>> modules;
  std::vector<CUfunction> functions;
  std::vector<CUdeviceptr> regions;
  Line line;

  explicit Model(const std::vector<char>& stored) {
    for (const Kernel& kernel : KERNELS) {
      CUmodule module;
      CUDA(cuModuleLoadData, &module, kernel.cubin);
      modules.emplace_back(module);
      CUDA(cuModuleGetFunction, &functions.emplace_back(), module, kernel.name);
      if (kernel.shared_bytes > 48 * 1024) {
        CUDA(cuFuncSetCacheConfig, functions.back(), CU_FUNC_CACHE_PREFER_SHARED);
        CUDA(cuFuncSetAttribute, functions.back(), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes);
      }
    }
    driver::Allocation staging(STAGING_EXTENT.size);
    if (WEIGHTS_EXTENT.stored) CUDA(cuMemcpyHtoD, weights, stored.data(), WEIGHTS_EXTENT.stored);
    if (STAGING_EXTENT.stored) CUDA(cuMemcpyHtoD, staging, stored.data() + WEIGHTS_EXTENT.stored, STAGING_EXTENT.stored);
    regions = {0, 0, weights, staging, arena};
    Line once;
    preparation(once);
    once.bind(regions, WEIGHTS);
    once.run(functions, nullptr);
    CUDA(cuCtxSynchronize, );
    inference(line);
    line.bind(regions, WEIGHTS);
  }

  void take(const std::vector<ModelTensor>& tensors, const CUdeviceptr* pointers, const char* kind) {
    for (size_t index = 0; index < tensors.size(); index++) {
      if (!pointers || (!pointers[index] && tensors[index].bytes) || pointers[index] % 16) {
        throw std::runtime_error(kind + std::to_string(index) + " must be a device pointer that is aligned to 16 bytes");
      }
      regions.push_back(pointers[index]);
    }
  }
};

const ModelTensor* model_input(int index) { return item(INPUTS, index); }

const ModelTensor* model_output(int index) { return item(OUTPUTS, index); }

Model* model_create(const char* weights_path) {
  Model* model = nullptr;
  succeeds([&] { model = new Model(read_weights(weights_path)); });
  return model;
}

int model_run(Model* model, const CUdeviceptr* inputs, const CUdeviceptr* outputs, CUstream stream) {
  auto run = [&] {
    if (!model) throw std::runtime_error("the model is NULL");
    Entered entered(model->context);
    model->regions.resize(INPUT);
    model->take(INPUTS, inputs, "input ");
    model->take(OUTPUTS, outputs, "output ");
    model->line.bind(model->regions, INPUT);
    model->line.run(model->functions, stream);
  };
  return succeeds(run) ? 0 : -1;
}

void model_destroy(Model* model) {
  if (!model) return;
  succeeds([&] {
    Entered entered(model->context);
    DRIVER(cuCtxSynchronize)();  // After a fault this fails, and the model is freed all the same.
    delete model;
  });
}

const char* model_error(void) { return last_error.c_str(); }
