//! `precision = bf16`.

use crate::{Finished, Project, repository};

/// The checkpoint's accuracy, the first epoch's loss, and the log.
fn train(precision: &str, instructions: &str) -> (f64, f64, String) {
    let project = Project::with_model(&format!(
        "[Model]\nloss = cross\nepochs = 5\nbatch_size = 32\nprecision = {precision}\n[Optimizer]\ntype = adam\n\
         [train_set]\ntype = csv\npath = {}\nlabel = digit\nscale = 0.0625\nvalidation_split = 0.3\n\
         [hidden]\ntype = fully_connected\ninput_shape = 1:1:64\nunit = 96\nactivation = relu\n\
         [digit]\ntype = fully_connected\nunit = 10\nactivation = softmax\n",
        repository("datasets/digits.csv")
    ));
    let mut command = project.command(&["train", "--json"]);
    let run: Finished = command
        .env("TRAINER_ISA", instructions)
        .output()
        .unwrap()
        .into();
    assert_eq!(run.code, Some(0), "{}", run.stderr);
    let events = crate::json_lines(&run.stdout);
    // An export is checked in f32, to its usual tolerance.
    project.ok(&["export", "--tflite"]);
    let figure = |event: usize, key: &str| events[event][key].as_f64().unwrap();
    (
        figure(4, "valid_accuracy"),
        figure(0, "train_loss"),
        run.stderr,
    )
}

#[test]
fn it_learns_as_well_as_f32_and_differs_only_where_it_is_used() {
    let (exact, narrow) = (train("f32", ""), train("bf16", ""));
    assert!(
        exact.0 > 0.8 && (exact.0 - narrow.0).abs() < 0.01,
        "{exact:?} {narrow:?}"
    );
    assert_eq!(exact.1 == narrow.1, narrow.2.contains("multiplied in f32"));
}

#[test]
fn a_processor_without_it_computes_in_f32_and_says_so() {
    let (exact, narrow) = (train("f32", "portable"), train("bf16", "portable"));
    assert_eq!(exact.1, narrow.1);
    assert!(narrow.2.contains("multiplied in f32") && !exact.2.contains("f32"));
}
