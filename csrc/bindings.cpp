// The Python module. Each header under bindings/ names one family of calls; they share this file's one compilation
// of pybind11 and of torch's casters.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/dense.h"
#include "bindings/layer.h"
#include "bindings/model.h"
#include "bindings/optimizer.h"

PYBIND11_MODULE(bert_engine_native, module) {
  // Turns torch's ValueError and TypeError into Python's, without the C++ stack.
  pybind11::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    }
  });
  engine::bind_dense(module);
  engine::bind_layer(module);
  engine::bind_model(module);
  engine::bind_optimizer(module);
}
