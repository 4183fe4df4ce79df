// The C functions on bad arguments, and what a host may expect of them. It prints only a failure.
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fenv.h>
#include <malloc.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <trainer.h>
#include <unistd.h>

#define OK(call) ((call) == TRAINER_OK || (puts(trainer_last_error()), abort(), 0))
#define FAILS(call, status, words) \
  (((call) == (status) && strstr(trainer_last_error(), words)) || (printf("line %d: %s\n", __LINE__, trainer_last_error()), fflush(stdout), abort(), 0))
#define INVALID(call, words) FAILS(call, TRAINER_INVALID, words)

enum { COUNT = 64, WIDTH = 200, CLASSES = 3, HEAD = 200 * CLASSES };
static const char INI[] = "[Model]\nloss = cross\nbatch_size = 32\nepochs = 3\n[Optimizer]\ntype = adam\n"
                          "[body]\ntype = fully_connected\ninput_shape = 200\nunit = 200\nactivation = tanh\n"
                          "[head]\ntype = fully_connected\nunit = 3\nactivation = softmax\n";
static float features[COUNT * WIDTH];
static int32_t classes[COUNT];
static const trainer_buffer INPUT = {TRAINER_FLOATS, features, COUNT * WIDTH}, LABEL = {TRAINER_CLASSES, classes, COUNT};
static const trainer_samples SAMPLES = {COUNT, &INPUT, 1, &LABEL, 1};

static int allocator_calls;
int mallopt(int parameter, int value) { return allocator_calls++, parameter * value; }
int malloc_trim(size_t spare) { return allocator_calls++, (int)spare; }

static trainer_model *opened(void) {
  trainer_model *model;
  OK(trainer_open_text(INI, &(trainer_options){.threads = 3}, &model));
  return model;
}

static void *train_head(void *head) {
  trainer_model *model = opened();
  OK(trainer_fit(model, &SAMPLES, 0, NULL, NULL));
  OK(trainer_get_weight(model, "head/weight", head, HEAD));
  trainer_close(model);
  return NULL;
}

static bool stop_at_once(const trainer_progress *progress, void *user) { return (void)user, progress->done == 0; }

static void null_pointers(void) {
  trainer_model *model = (void *)1;
  float values[HEAD];
  INVALID(trainer_open(NULL, NULL, &model), "`path` is null");
  assert(model == NULL);
  INVALID(trainer_open_text(NULL, NULL, &model), "null");
  INVALID(trainer_open_text(INI, NULL, NULL), "`model` is null");
  INVALID(trainer_open_text(INI, &(trainer_options){.override_count = 1}, &model), "`overrides` is null");
  INVALID(trainer_open_text(INI, &(trainer_options){.backbone_count = 1}, &model), "`backbones` is null");
  for (int has_model = 0; has_model < 2; has_model++) {
    model = has_model ? opened() : NULL;
    if (has_model) OK(trainer_step(model, &SAMPLES, NULL));
    INVALID(trainer_load(model, NULL, TRAINER_USE), "null");
    INVALID(trainer_load_memory(model, "a.bin", NULL, 4, TRAINER_USE), "null");
    INVALID(trainer_fit(model, &(trainer_samples){COUNT, NULL, 1, &LABEL, 1}, 1, NULL, NULL), "null");
    INVALID(trainer_step(model, NULL, NULL), "null");
    INVALID(trainer_step(model, &(trainer_samples){COUNT, &(trainer_buffer){TRAINER_FLOATS, NULL, 9}, 1, &LABEL, 1}, NULL), "null");
    INVALID(trainer_evaluate(model, &SAMPLES, NULL), "null");
    INVALID(trainer_predict(model, NULL, values, HEAD), "null");
    INVALID(trainer_predict(model, &SAMPLES, NULL, COUNT * CLASSES), "null");
    INVALID(trainer_count(model, TRAINER_INPUTS, NULL), "null");
    INVALID(trainer_describe(model, TRAINER_INPUTS, 0, NULL), "null");
    INVALID(trainer_get_weight(model, NULL, values, HEAD), "null");
    INVALID(trainer_get_weight(model, "head/weight", NULL, HEAD), "null");
    INVALID(trainer_set_weight(model, "head/weight", NULL, HEAD), "null");
    INVALID(trainer_save(model, NULL), "null");
    INVALID(trainer_export(model, NULL, TRAINER_FP32, NULL), "null");
    trainer_close(model);
  }
}

static void wrong_sizes_and_values(void) {
  trainer_model *model;
  float values[HEAD];
  trainer_tensor tensor;
  INVALID(trainer_open_text("[Model]\n[x]\ntype = fuly_connected\n", NULL, &model), "model.ini:3");
  INVALID(trainer_open("absent.ini", NULL, &model), "cannot read absent.ini");
  INVALID(trainer_open_text(INI, &(trainer_options){.engine = 9}, &model), "no engine 9");
  setenv("VK_DRIVER_FILES", "absent.json", 1);
  OK(trainer_open_text(INI, &(trainer_options){.engine = TRAINER_GPU, .device = 99}, &model));
  FAILS(trainer_step(model, &SAMPLES, NULL), TRAINER_NO_DEVICE, "help");
  trainer_close(model);
  OK(trainer_open_text(INI, &(trainer_options){.memory_limit = 1 << 20}, &model));
  FAILS(trainer_fit(model, &SAMPLES, 1, NULL, NULL), TRAINER_NO_MEMORY, "already take");
  trainer_close(model);
  model = opened();
  INVALID(trainer_predict(model, &SAMPLES, values, COUNT * CLASSES), "still random");
  FAILS(trainer_fit(model, &SAMPLES, 1, stop_at_once, NULL), TRAINER_CANCELLED, "interrupted");
  INVALID(trainer_step(model, &(trainer_samples){0, &INPUT, 1, &LABEL, 1}, NULL), "no samples");
  INVALID(trainer_step(model, &(trainer_samples){COUNT - 1, &INPUT, 1, &LABEL, 1}, NULL), "is given 12800");
  INVALID(trainer_step(model, &(trainer_samples){SIZE_MAX, &INPUT, 1, &LABEL, 1}, NULL), "is given 12800");
  INVALID(trainer_step(model, &(trainer_samples){COUNT, &INPUT, 1, NULL, 0}, NULL), "takes 1 label(s)");
  INVALID(trainer_step(model, &(trainer_samples){COUNT, &(trainer_buffer){TRAINER_FLOATS, features, SIZE_MAX}, 1, &LABEL, 1}, NULL), "cannot be");
  INVALID(trainer_step(model, &(trainer_samples){COUNT, &(trainer_buffer){9, features, 1}, 1, &LABEL, 1}, NULL), "`type` cannot be 9");
  classes[5] += CLASSES;
  INVALID(trainer_step(model, &SAMPLES, NULL), "sample 6: the label `head` takes -1 to 2, not 5");
  classes[5] -= CLASSES;
  INVALID(trainer_predict(model, &SAMPLES, values, COUNT * CLASSES - 1), "room for 191");
  INVALID(trainer_get_weight(model, "head/weight", values, HEAD - 1), "has 600 values");
  INVALID(trainer_get_weight(model, "head/weights", values, HEAD), "did you mean `head/weight`");
  INVALID(trainer_set_weight(model, "head/bias", (float[]){0, NAN, 0}, CLASSES), "head/bias");
  INVALID(trainer_describe(model, TRAINER_WEIGHTS, 4, &tensor), "cannot be 4");
  INVALID(trainer_describe(model, -1, 0, &tensor), "`list` cannot be -1");
  OK(trainer_describe(model, TRAINER_WEIGHTS, 2, &tensor));
  assert(!strcmp(tensor.name, "head/weight") && tensor.length == HEAD && tensor.shape[tensor.rank - 1] == CLASSES);
  trainer_close(model);
}

static void damaged_files(void) {
  static char bytes[1 << 20];
  float before[HEAD], after[HEAD];
  trainer_model *model = opened();
  OK(trainer_step(model, &SAMPLES, NULL));
  OK(trainer_save(model, "whole.safetensors"));
  INVALID(trainer_save(model, "absent/whole.safetensors"), "cannot write");
  FILE *file = fopen("whole.safetensors", "rb");
  size_t size = fread(bytes, 1, sizeof bytes, file);
  fclose(file);
  OK(trainer_step(model, &SAMPLES, NULL));
  OK(trainer_get_weight(model, "head/weight", before, HEAD));
  for (size_t at = 0; at < size; at += 1 + at / 2) {
    INVALID(trainer_load_memory(model, "cut.safetensors", bytes, at, TRAINER_USE), "cut.safetensors");
    bytes[at] ^= 0x10;
    INVALID(trainer_load_memory(model, "bad.safetensors", bytes, size, TRAINER_RESUME), "bad.safetensors");
    bytes[at] ^= 0x10;
  }
  OK(trainer_get_weight(model, "head/weight", after, HEAD));
  assert(!memcmp(before, after, sizeof after));
  OK(trainer_load_memory(model, "whole.safetensors", bytes, size, TRAINER_RESUME));
  OK(trainer_step(model, &SAMPLES, NULL));
  OK(trainer_get_weight(model, "head/weight", after, HEAD));
  assert(!memcmp(before, after, sizeof after));
  trainer_close(model);
}

// Those in that state, or with 0 all.
static int threads(char state) {
  int count = 0;
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *task; (task = readdir(tasks));) {
    char path[300], found = 0;
    snprintf(path, sizeof path, "/proc/self/task/%s/stat", task->d_name);
    FILE *file = task->d_name[0] == '.' ? NULL : fopen(path, "r");
    if (!file) continue;
    count += fscanf(file, "%*d (%*[^)]) %c", &found) == 1 && (!state || found == state);
    fclose(file);
  }
  closedir(tasks);
  return count;
}

static void await_threads(char state, int count) {
  for (int tries = 0; threads(state) != count; tries++) {
    assert(tries < 3000);
    usleep(10000);
  }
}

static void the_host_is_left_as_it_was(void) {
  static float heads[4][HEAD];
  pthread_t others[2];
  train_head(heads[0]);
  for (int index = 0; index < 2; index++) pthread_create(&others[index], NULL, train_head, heads[1 + index]);
  fesetround(FE_UPWARD);
  feclearexcept(FE_ALL_EXCEPT);
  int traps = feenableexcept(FE_INVALID | FE_OVERFLOW | FE_UNDERFLOW) < 0 ? 0 : fegetexcept();
  train_head(heads[3]);
  assert(fegetround() == FE_UPWARD && fegetexcept() == traps && !fetestexcept(FE_ALL_EXCEPT));
  fesetenv(FE_DFL_ENV);
  for (int index = 0; index < 2; index++) pthread_join(others[index], NULL);
  for (int index = 1; index < 4; index++) assert(!memcmp(heads[0], heads[index], sizeof heads[0]));

  trainer_model *model = opened();
  OK(trainer_step(model, &SAMPLES, NULL));
  await_threads('S', 2);
  trainer_close(model);
  await_threads(0, 1);
  int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
  for (int index = 0; index < 4; index++) {
    struct sigaction action;
    sigaction(signals[index], NULL, &action);
    assert(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN);
  }
  assert(allocator_calls == 0);
}

// With the argument `no-code`, the kernel refuses to make memory executable. Exit 77 if it cannot.
int main(int argc, char **argv) {
  enum { SET_MDWE = 65, REFUSE_EXEC_GAIN = 1 };
  if (argc > 1 && !strcmp(argv[1], "no-code") && prctl(SET_MDWE, REFUSE_EXEC_GAIN, 0L, 0L, 0L)) return 77;
  for (int index = 0; index < COUNT * WIDTH; index++) features[index] = index * 7919 % 101 / 100.0f;
  for (int index = 0; index < COUNT; index++) classes[index] = index % CLASSES;
  null_pointers();
  wrong_sizes_and_values();
  damaged_files();
  the_host_is_left_as_it_was();
  return 0;
}
