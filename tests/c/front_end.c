/* Feeds stdin's 16-bit samples to the front end in model.h, in uneven pieces. It writes each frame's bands as
   floats, and then the model's input. */
#include <stdio.h>

#include "model.h"

int main(void) {
  static model_front_end state;
  int16_t samples[7];
  model_front_end_reset(&state);
  for (size_t count; (count = fread(samples, sizeof *samples, 7, stdin)) > 0;) {
    if (model_front_end_push(&state, samples, (long)count)) fwrite(state.bands, sizeof state.bands, 1, stdout);
  }
  fwrite(state.features, sizeof state.features, 1, stdout);
  return 0;
}
