// Teaches a shipped reader of digits three of a user's own signs, from 36 drawings in memory.
// Usage: personalize digits.ini digits.safetensors. It writes signs.safetensors.
#include <stdio.h>
#include <stdlib.h>
#include <trainer.h>

enum { SIDE = 8, SIGNS = 3, DRAWINGS = 36 };
static const char *const NAMES[SIGNS] = {"plus", "cross", "box"};

static void check(trainer_status status) {
  if (status != TRAINER_OK) {
    fprintf(stderr, "error: %s\n", trainer_last_error());
    exit(1);
  }
}

// Stands in for a touch pad. Ink runs from 0 to 16, as in the digits that the model was trained on.
static void draw(uint8_t pixels[SIDE][SIDE], int sign, int variant) {
  int ink = 10 + variant % 7, row = 3 + variant % 2, column = 3 + variant / 2 % 2;
  for (int y = 0; y < SIDE; y++) {
    for (int x = 0; x < SIDE; x++) {
      int down = abs(y - row), across = abs(x - column), reach = down > across ? down : across;
      bool on[SIGNS] = {down == 0 || across == 0, down == across, reach == 2 + variant / 4 % 2};
      pixels[y][x] = on[sign] && reach <= 3 ? ink : 0;
    }
  }
}

// Return false to stop: the model keeps what it has learnt so far.
static bool show(const trainer_progress *progress, void *user) {
  (void)user;
  if (progress->epoch_json && progress->epoch % 10 == 0)
    printf("epoch %zu of %zu: loss %.4f\n", progress->epoch, progress->last_epoch, progress->loss);
  return true;
}

int main(int argc, char **argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s digits.ini digits.safetensors\n", argv[0]);
    return 2;
  }
  static uint8_t pixels[DRAWINGS][SIDE][SIDE];
  int32_t signs[DRAWINGS];
  for (int index = 0; index < DRAWINGS; index++) {
    signs[index] = index % SIGNS;
    draw(pixels[index], signs[index], index / SIGNS);
  }
  trainer_buffer input = {TRAINER_BYTES, pixels, sizeof pixels};
  trainer_buffer label = {TRAINER_CLASSES, signs, DRAWINGS};
  trainer_samples samples = {DRAWINGS, &input, 1, &label, 1};

  // The shipped layers stay as they are, and a head of another size starts afresh.
  const char *changes[] = {"digit.unit=3", "model.freeze=conv1,norm,conv2", "model.batch_size=12"};
  trainer_options options = {.threads = 2, .memory_limit = 64 << 20, .overrides = changes, .override_count = 3};
  trainer_model *model;
  check(trainer_open(argv[1], &options, &model));
  check(trainer_load(model, argv[2], TRAINER_FINE_TUNE));
  check(trainer_fit(model, &samples, 30, show, NULL));
  check(trainer_save(model, "signs.safetensors"));
  trainer_close(model);

  // Another day. The checkpoint remembers the changes, and how pixels are scaled.
  check(trainer_open(argv[1], NULL, &model));
  check(trainer_load(model, "signs.safetensors", TRAINER_USE));
  for (int sign = 0; sign < SIGNS; sign++) {
    float scores[SIGNS];
    draw(pixels[0], sign, 13);
    trainer_buffer drawing = {TRAINER_BYTES, pixels[0], sizeof pixels[0]};
    check(trainer_predict(model, &(trainer_samples){1, &drawing, 1, NULL, 0}, scores, SIGNS));
    int best = 0;
    for (int other = 1; other < SIGNS; other++) best = scores[other] > scores[best] ? other : best;
    printf("a new %s is read as %s (%.9g)\n", NAMES[sign], NAMES[best], scores[best]);
  }
  trainer_close(model);
  return 0;
}
