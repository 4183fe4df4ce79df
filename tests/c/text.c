// Prints a classifier's answer to a text, and a language model's: text CLASSIFIER.ini DECODER.ini TEXT
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <trainer.h>

static bool print(const char *text, void *file) { return fputs(text, file) >= 0; }

static bool stop(const char *text, void *calls) { return (void)text, ++*(int *)calls < 2; }

int main(int argc, char **argv) {
  trainer_model *classifier, *decoder;
  float scores[2];
  int calls = 0;
  assert(argc == 4 && trainer_open(argv[1], NULL, &classifier) == TRAINER_OK && trainer_open(argv[2], NULL, &decoder) == TRAINER_OK);
  assert(trainer_load(classifier, "runs/classifier/best.safetensors", TRAINER_USE) == TRAINER_OK);
  assert(trainer_predict_text(classifier, argv[3], scores, 2) == TRAINER_OK);
  printf("%.9g %.9g\n", scores[0], scores[1]);
  assert(trainer_generate(decoder, argv[3], false, 12, 0, print, stdout) == TRAINER_OK);

  assert(trainer_generate(decoder, argv[3], false, 12, 0, stop, &calls) == TRAINER_CANCELLED && calls == 2);
  assert(trainer_generate(decoder, NULL, false, 12, 0, print, stdout) == TRAINER_INVALID);
  assert(trainer_generate(classifier, argv[3], false, 12, 0, print, stdout) == TRAINER_INVALID);
  assert(trainer_predict_text(classifier, argv[3], scores, 1) == TRAINER_INVALID);
  assert(trainer_predict_text(classifier, "\xff", scores, 2) == TRAINER_INVALID && strstr(trainer_last_error(), "UTF-8"));
  trainer_close(classifier);
  trainer_close(decoder);
  return 0;
}
