// Declares as much of TFLite Micro as the example program uses, since no package has its headers.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum TfLiteStatus { kTfLiteOk };
enum TfLiteType { kTfLiteFloat32, kTfLiteInt8 };

struct TfLiteTensor {
  TfLiteType type;
  union { float *f; int8_t *int8; } data;
  struct { float scale; int32_t zero_point; } params;
  size_t bytes;
};

namespace tflite {
struct Model;
const Model *GetModel(const void *buffer);

struct MicroOpResolver {};
// The test defines OPS as a method for each op that the export reports.
template <unsigned count> struct MicroMutableOpResolver : MicroOpResolver { OPS };

struct MicroInterpreter {
  MicroInterpreter(const Model *model, const MicroOpResolver &resolver, uint8_t *arena, size_t size);
  TfLiteStatus AllocateTensors();
  TfLiteStatus Invoke();
  TfLiteTensor *input(size_t index);
  TfLiteTensor *output(size_t index);
};
}
