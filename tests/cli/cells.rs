//! A long unrolled cell runs as a loop, and gives what its copies would.

use crate::{Project, assert_close, random_floats, words};

const STEPS: usize = 24;

/// `layers` follow an input of 24 rows and a state. `width` is that of their result.
fn project(layers: &str, cell: &str, width: usize) -> Project {
    let project = Project::with_model(&format!(
        "[Model]\nloss = mse\nbatch_size = 3\nsave_path = out.bin\n[Optimizer]\ntype = sgd\nlearning_rate = 0.5\n\
         [train_set]\ntype = file\npath = train.dat\n[x]\ntype = input\ninput_shape = 1:{STEPS}:3\n\
         [h]\ntype = input\ninput_shape = 1:1:4\n{}",
        layers.replace(';', "\n")
    ));
    project.write("cell.ini", cell.replace(';', "\n"));
    project.write_floats("train.dat", &random_floats(0, 6 * (3 * STEPS + 4 + width)));
    project
}

fn trained(project: &Project, file: &str) -> Vec<f32> {
    project.ok(&["train", file, "--weights", "start.bin"]);
    let mut weights = project.read_floats("out.bin");
    weights.truncate(weights.len() - 2);
    weights
}

/// `export --ini` writes the copies as plain layers, which are never rolled.
fn assert_rolls(layers: &str, cell: &str, width: usize, loops: usize) {
    let project = project(layers, cell, width);
    let ops = project.ok(&words("inspect --after lower")).stdout;
    assert_eq!(ops.matches("= Loop").count(), loops, "{ops}");
    assert!(ops.lines().count() < 200, "{ops}");
    let count = project.json(&["inspect"])[0]["parameters"]
        .as_u64()
        .unwrap();
    let start = Vec::from_iter(random_floats(1, count as usize).iter().map(|it| it / 2.0));
    project.write_floats("start.bin", &start);
    project.ok(&words("export --ini -o copies.ini"));
    let rolled = trained(&project, "model.ini");
    assert!(rolled[..start.len()] != start);
    project.ok(&words("export --tflite"));
    assert_close(&rolled, &trained(&project, "copies.ini"), 1e-5);
}

const LOOP: &str =
    "[loop];backbone = cell.ini;unroll_for = 24;input_layers = x, h;input_is_sequence = x";

#[test]
fn a_cell_with_dropout_and_every_step_as_its_result() {
    assert_rolls(
        &format!("{LOOP};recurrent_input = cell(1);recurrent_output = cell;as_sequence = cell"),
        "[cell];type = grucell;unit = 4;dropout_rate = 0.2",
        4 * STEPS,
        1,
    );
}

#[test]
fn a_cell_of_several_layers_with_only_its_last_step_read() {
    assert_rolls(
        &format!("{LOOP};recurrent_input = both(1);recurrent_output = state"),
        "[both];type = concat;axis = 3;[gate];type = fully_connected;unit = 4;activation = softmax;\
         [new];type = fully_connected;unit = 4;input_layers = both;activation = gelu;\
         [mixed];type = multiply;input_layers = gate, new;[state];type = layer_normalization;axis = 3;epsilon = 0.1",
        4,
        1,
    );
}

#[test]
fn a_cell_that_reads_the_steps_of_another() {
    let recurrence = "recurrent_input = cell(1);recurrent_output = cell";
    assert_rolls(
        &format!(
            "{LOOP};{recurrence};as_sequence = cell;[rows];type = reshape;target_shape = 1:24:4;\
             [upper];backbone = cell.ini;unroll_for = 24;input_layers = rows, h;input_is_sequence = rows;{recurrence}"
        ),
        "[cell];type = rnncell;unit = 4",
        4,
        2,
    );
}

#[test]
fn a_cell_that_couples_samples_stays_written_out() {
    let layers = format!("{LOOP};recurrent_input = cell(1);recurrent_output = norm");
    let project = project(
        &layers,
        "[cell];type = rnncell;unit = 4;[norm];type = batch_normalization",
        4,
    );
    assert!(
        !project
            .ok(&words("inspect --after differentiable"))
            .stdout
            .contains("= Loop")
    );
    project.ok(&["train"]);
}
