// ./model IN... OUT... runs one inference, from files of raw tensors to others. weights.bin lies beside the program.
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "driver.h"
#include "model.h"

namespace {

using Bytes = std::vector<char>;

std::vector<ModelTensor> all(const ModelTensor* (*item)(int)) {
  std::vector<ModelTensor> tensors;
  while (const ModelTensor* tensor = item(tensors.size())) tensors.push_back(*tensor);
  return tensors;
}

std::string form_of(const ModelTensor& tensor) {
  std::string text = std::string(tensor.type) + "[";
  for (int axis = 0; axis < tensor.rank; axis++) text += (axis ? "," : "") + std::to_string(tensor.shape[axis]);
  return text + "]";
}

std::runtime_error failure(const char* verb, const std::string& path, int number) {
  return std::runtime_error(std::string("cannot ") + verb + " '" + path + "': " + strerror(number));
}

Bytes read_tensor(const std::string& path, const ModelTensor& tensor) {
  FILE* file = fopen(path.c_str(), "rb");
  if (!file) throw failure("read", path, errno);
  Bytes content(tensor.bytes + 1);
  size_t count = fread(content.data(), 1, content.size(), file);
  int error = ferror(file) ? errno : 0;
  fclose(file);
  if (error) throw failure("read", path, error);
  if (count != tensor.bytes) {
    throw std::runtime_error("'" + path + "' must have the " + std::to_string(tensor.bytes) + " bytes of " +
                             form_of(tensor) + ", but has " + (count < tensor.bytes ? std::to_string(count) : "more"));
  }
  return content;
}

// A file that appears only once it is whole. A pipe, a device or a link is written as it is.
class Destination {
 public:
  Destination(const std::string& path, int number) : path_(path) {
    struct stat status;
    bool exists = !lstat(path.c_str(), &status);
    if (!exists || S_ISREG(status.st_mode)) {
      temporary_ = path + "." + std::to_string(getpid()) + "." + std::to_string(number) + ".tmp";
    }
    file_ = temporary_.empty() ? fopen(path.c_str(), "wb") : fopen(temporary_.c_str(), "wbx");
    if (!file_) throw failure("write", path_, errno);
    if (exists && !temporary_.empty()) fchmod(fileno(file_), status.st_mode & 0777);
  }
  Destination(const Destination&) = delete;
  ~Destination() {
    fclose(file_);
    if (!temporary_.empty()) unlink(temporary_.c_str());
  }

  void write(const Bytes& content) {
    bool is_short = !content.empty() && fwrite(content.data(), 1, content.size(), file_) != content.size();
    if (is_short || fflush(file_)) throw failure("write", path_, errno);
  }

  void publish() {
    if (!temporary_.empty() && rename(temporary_.c_str(), path_.c_str())) throw failure("write", path_, errno);
  }

 private:
  std::string path_, temporary_;
  FILE* file_;
};

std::string weights_path() {
  char path[PATH_MAX];
  ssize_t length = readlink("/proc/self/exe", path, sizeof path);
  std::string program(path, std::max<ssize_t>(length, 0));
  return program.substr(0, program.rfind('/') + 1) + "weights.bin";
}

void infer(const std::vector<ModelTensor>& inputs, const std::vector<ModelTensor>& outputs, char** paths) {
  std::vector<Bytes> given;
  for (const ModelTensor& tensor : inputs) given.push_back(read_tensor(*paths++, tensor));
  std::unique_ptr<Model, void (*)(Model*)> model(model_create(weights_path().c_str()), model_destroy);
  if (!model) throw std::runtime_error(model_error());

  std::deque<driver::Allocation> memory;
  std::vector<CUdeviceptr> sources, results;
  for (size_t index = 0; index < inputs.size(); index++) {
    sources.push_back(memory.emplace_back(inputs[index].bytes));
    if (inputs[index].bytes) CUDA(cuMemcpyHtoD, sources[index], given[index].data(), inputs[index].bytes);
  }
  for (const ModelTensor& tensor : outputs) results.push_back(memory.emplace_back(tensor.bytes));
  if (model_run(model.get(), sources.data(), results.data(), nullptr)) throw std::runtime_error(model_error());
  CUDA(cuCtxSynchronize, );

  std::deque<Destination> files;
  for (size_t index = 0; index < outputs.size(); index++) {
    Bytes content(outputs[index].bytes);
    if (!content.empty()) CUDA(cuMemcpyDtoH, content.data(), results[index], content.size());
    files.emplace_back(paths[index], index).write(content);
  }
  for (Destination& file : files) file.publish();
}

}  // namespace

int main(int count, char** words) {
  const std::vector<ModelTensor> inputs = all(model_input), outputs = all(model_output);
  if (size_t(count) != 1 + inputs.size() + outputs.size()) {
    std::string usage = std::string("usage: ") + words[0];
    for (const ModelTensor& tensor : inputs) usage += " IN:" + form_of(tensor);
    for (const ModelTensor& tensor : outputs) usage += " OUT:" + form_of(tensor);
    fprintf(stderr, "%s\n", usage.c_str());
    return 2;
  }
  try {
    infer(inputs, outputs, words + 1);
  } catch (const std::exception& error) {
    fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
