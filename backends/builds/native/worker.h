// What the TensorFlow op needs from a BytePS worker. The two cannot share a source file, because
// both define LOG and CHECK.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

namespace byteps_host {

enum class Type { kFloat32, kFloat64, kInt32, kInt64 };

struct Sum {
  Type type;
  const char* input;
  char* output;
  size_t bytes;
  std::function<void()> done;  // Called on another thread, once `output` is written.
};

// Queues a sum of at least one element. Returns why it was refused, or an empty string.
std::string Submit(Sum sum);

}  // namespace byteps_host
