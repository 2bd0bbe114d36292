/* One model's inference, for fixed shapes and one kind of GPU. Link with libmodel.so or model.o. */
#ifndef TRITONOPS_MODEL_H
#define TRITONOPS_MODEL_H

#include <cuda.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct Model Model;

/* An input or an output. Its elements are contiguous, with the last axis innermost. */
typedef struct {
  const char* type; /* such as "float32" or "int64" */
  int rank;
  const int64_t* shape;
  size_t bytes;
} ModelTensor;

/* The inputs and the outputs, in the order of the ONNX file. An index past the last one gives NULL. */
const ModelTensor* model_input(int index);
const ModelTensor* model_output(int index);

/* Loads the kernels and weights.bin, and allocates all the memory that a run needs. It takes this thread's current
   context, or else makes the first GPU's primary context current. Returns NULL on failure. */
Model* model_create(const char* weights_path);

/* Queues one inference on `stream`. It neither waits nor allocates, so a CUDA graph can capture it. The pointers are
   device memory, aligned to 16 bytes, and an output may overlap no other tensor. A model has one arena, so its runs must
   not overlap, on the host or on the GPU: create one for each thread and stream. Returns 0, or -1 on failure. */
int model_run(Model* model, const CUdeviceptr* inputs, const CUdeviceptr* outputs, CUstream stream);

/* Waits for the GPU, and frees the model. NULL is ignored. */
void model_destroy(Model* model);

/* One line that says why this thread's last call failed. */
const char* model_error(void);

#ifdef __cplusplus
}
#endif

#endif
