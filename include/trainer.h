/* Trains, inside an app, a neural network that an INI file describes. docs/library.md is the manual.
 *
 * Generated from src/capi; `TRAINER_WRITE_HEADER=1 cargo test header` writes it again. */

#ifndef TRAINER_H
#define TRAINER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A model with its weights. One thread at a time may use it.
typedef struct trainer_model trainer_model;

// `TRAINER_OK`, or what went wrong; `trainer_last_error` has the message.
typedef int trainer_status;

// Bytes that stand for the file of that name.
typedef struct trainer_file {
  const char *name;
  const void *data;
  size_t size;
} trainer_file;

// What a model runs on.
typedef int trainer_engine;

// All zeros are the defaults.
typedef struct trainer_options {
  // 0 is one per core. Results do not depend on it.
  size_t threads;
  // In bytes, for this model. 0 leaves it to the model file.
  uint64_t memory_limit;
  // Of first weights, shuffling, augmentation and dropout.
  uint64_t seed;
  // Changes to the model file, such as "head.unit=3".
  const char *const *overrides;
  size_t override_count;
  // .tflite backbones, each under the name that the model file gives it.
  const struct trainer_file *backbones;
  size_t backbone_count;
  // It replaces the model file's `engine`.
  trainer_engine engine;
  // Which GPU; they are counted from the best.
  size_t device;
} trainer_options;

// What weights are loaded for.
typedef int trainer_purpose;

// What the values of a `trainer_buffer` are.
typedef int trainer_type;

// One input or label of every sample, back to back, in the units of the training data's files.
typedef struct trainer_buffer {
  trainer_type type;
  const void *data;
  // In values, not bytes.
  size_t length;
} trainer_buffer;

// A buffer for each input and each label, in the model's order. To predict, labels may be left out.
typedef struct trainer_samples {
  size_t count;
  const struct trainer_buffer *inputs;
  size_t input_count;
  const struct trainer_buffer *labels;
  size_t label_count;
} trainer_samples;

typedef struct trainer_progress {
  // From 1, over the model's whole training. It is 0 while frozen layers are run ahead.
  size_t epoch;
  size_t last_epoch;
  // Samples of this pass over the data.
  size_t done;
  size_t samples;
  // False for a pass that validates, or that runs frozen layers ahead.
  bool is_training;
  // The epoch's mean so far, or NaN before there is one.
  double loss;
  // NULL but once at the end of each epoch: then the line that `trainer train --json` prints.
  const char *epoch_json;
} trainer_progress;

// Called on the caller's thread before each pass and after each batch. Returning false cancels. It must
// not use the model.
typedef bool (*trainer_callback)(const struct trainer_progress *progress, void *user);

// A figure that does not apply is NaN.
typedef struct trainer_scores {
  double loss;
  double accuracy;
  double mae;
} trainer_scores;

// Gets each new piece of text in UTF-8, which may be empty and lasts only for the call. False stops the writing.
typedef bool (*trainer_text_callback)(const char *text, void *user);

// One of a model's lists of tensors.
typedef int trainer_list;

// Its pointers hold until the model's next `trainer_describe`, or until it is closed.
typedef struct trainer_tensor {
  const char *name;
  // Channels, rows and columns of one sample; for a weight, as a checkpoint has it.
  const size_t *shape;
  size_t rank;
  // The product of the shape.
  size_t length;
  // What an input's values must be, in words, or "".
  const char *description;
  // The names of an output's classes or columns, if training had any.
  const char *const *classes;
  size_t class_count;
} trainer_tensor;

// How an export is made smaller.
typedef int trainer_quantization;

#define TRAINER_OK 0

// A model, a file, the data or an argument is wrong, or a file cannot be read or written.
#define TRAINER_INVALID 1

// The memory limit, or the machine, has no room for the model.
#define TRAINER_NO_MEMORY 2

// A loss or a weight is no longer a finite number.
#define TRAINER_DIVERGED 3

// The callback has stopped the call.
#define TRAINER_CANCELLED 4

// A bug in the library. The model is only fit to be closed.
#define TRAINER_INTERNAL 5

// There is no such GPU, or it has failed.
#define TRAINER_NO_DEVICE 6

// What its file says, which by default is the CPU.
#define TRAINER_AS_IN_FILE 0

// The processor's cores.
#define TRAINER_CPU 1

// A device of Vulkan or Metal.
#define TRAINER_GPU 2

// `float`.
#define TRAINER_FLOATS 0

// `int32_t`: ids or counts, up to 2^24 in size.
#define TRAINER_INTEGERS 1

// `uint8_t`.
#define TRAINER_BYTES 2

// `uint8_t`, with each pixel's channels side by side.
#define TRAINER_PIXELS 3

// `int16_t` sound, which is divided by 32768.
#define TRAINER_SOUND 4

// `int32_t`: a class for each row of a label, from 0.
#define TRAINER_CLASSES 5

// To predict with, or to train further. They must be of exactly this model.
#define TRAINER_USE 0

// A head of another size or name starts afresh.
#define TRAINER_FINE_TUNE 1

// To go on from a saved checkpoint as if training had never stopped.
#define TRAINER_RESUME 2

// In the order in which samples give them.
#define TRAINER_INPUTS 0

// In the same way.
#define TRAINER_LABELS 1

// In the order in which they are predicted.
#define TRAINER_OUTPUTS 2

// With the statistics of normalizations.
#define TRAINER_WEIGHTS 3

// No quantization.
#define TRAINER_FP32 0

// 16-bit weights.
#define TRAINER_FP16 1

// int8 weights, and float activations.
#define TRAINER_DYNAMIC 2

// int8 throughout, calibrated on samples.
#define TRAINER_INT8 3

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *trainer_version(void);

// Opens an INI file. Its data files need not exist. `options` may be NULL. On failure, `*model` is NULL.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_open(const char *path,
                            const struct trainer_options *options,
                            struct trainer_model **model);

// The same from the file's text. Paths in it start from the working directory.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_open_text(const char *ini,
                                 const struct trainer_options *options,
                                 struct trainer_model **model);

// Ends the model's threads, and frees its memory. NULL is allowed.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
void trainer_close(struct trainer_model *model);

// Replaces the weights by those of a .safetensors or .bin file. On failure, nothing has changed.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_load(struct trainer_model *model, const char *path, trainer_purpose purpose);

// The same from memory, which is not needed afterwards. The extension of `name` gives the format.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_load_memory(struct trainer_model *model,
                                   const char *name,
                                   const void *data,
                                   size_t size,
                                   trainer_purpose purpose);

// Trains for so many more epochs or, with 0, up to the model's own count. With NULL for `samples`, it
// reads the model's data sections. `callback` may be NULL. A cancelled call keeps its progress.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_fit(struct trainer_model *model,
                           const struct trainer_samples *samples,
                           size_t epochs,
                           trainer_callback callback,
                           void *user);

// One training step with these samples as its batch, whatever their number. `loss` may be NULL.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_step(struct trainer_model *model, const struct trainer_samples *samples, float *loss);

// Measures the model on labelled samples.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_evaluate(struct trainer_model *model,
                                const struct trainer_samples *samples,
                                struct trainer_scores *scores);

// Writes each sample's outputs in turn, in the labels' own units: `length` floats in all.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_predict(struct trainer_model *model,
                               const struct trainer_samples *samples,
                               float *outputs,
                               size_t length);

// As `trainer_predict`, for one text in UTF-8. The model needs a `pretrained` tokenizer.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_predict_text(struct trainer_model *model,
                                    const char *sample,
                                    float *outputs,
                                    size_t length);

// Has a language model answer the prompt or, if `raw`, go on with it. A `temperature` of 0 is greedy.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_generate(struct trainer_model *model,
                                const char *prompt,
                                bool raw,
                                size_t max_tokens,
                                double temperature,
                                trainer_text_callback callback,
                                void *user);

// The length of one of the model's lists.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_count(struct trainer_model *model, trainer_list list, size_t *count);

// One entry of a list, counted from 0.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_describe(struct trainer_model *model,
                                trainer_list list,
                                size_t index,
                                struct trainer_tensor *tensor);

// Copies out a weight such as "head/weight", in the order of a checkpoint.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_get_weight(struct trainer_model *model,
                                  const char *name,
                                  float *values,
                                  size_t length);

// Replaces a weight. The model then counts as trained.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_set_weight(struct trainer_model *model,
                                  const char *name,
                                  const float *values,
                                  size_t length);

// Writes a .safetensors checkpoint, which can be resumed, or a .bin. An old file stays whole until the new one is.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_save(struct trainer_model *model,
                            const char *path);

// Writes a .tflite, once it has been checked against the model on the labelled `samples`. int8 is
// calibrated on them. With NULL, the model's own data serves. Without that too, only int8 is
// refused, and the check is on random inputs.
//
// # Safety
// Each pointer is null or valid, and no other call is using the model.
trainer_status trainer_export(struct trainer_model *model,
                              const char *path,
                              trainer_quantization quantization,
                              const struct trainer_samples *samples);

// The message of this thread's latest failure, in UTF-8. It holds until the next one.
const char *trainer_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TRAINER_H */
