//! A step of an embedding goes through the rows that it looked up, and no others.

use crate::{Project, assert_close, random_floats, words};

/// Four ids in each sample. Ids from 6 on are in the first batch alone.
fn project() -> Project {
    let project = Project::with_model(
        "[Model]\nloss = mse\nbatch_size = 4\nepochs = 2\n[Optimizer]\ntype = sgd\nlearning_rate = 0.05\n\
         [train_set]\ntype = file\npath = train.dat\nshuffle = false\n\
         [table]\ntype = embedding\ninput_shape = 1:1:4\nin_dim = 12\nout_dim = 3\nweight_initializer = ones\n",
    );
    let samples = (0..16).flat_map(|sample| {
        let limit = if sample < 4 { 11 } else { 6 };
        let ids = (0..4).map(move |place| ((3 * sample + place) % limit) as f32);
        ids.chain(random_floats(sample as u64, 12))
    });
    project.write_floats("train.dat", &Vec::from_iter(samples));
    project.write_floats("ids.dat", &Vec::from_iter((0..12).map(|id| id as f32)));
    project
}

/// The first twelve rows after training. A table of twelve is gone through whole.
fn trained_rows(in_dim: usize, settings: &str) -> Vec<f32> {
    let (project, settings) = (project(), format!("--set table.in_dim={in_dim} {settings}"));
    project.ok(&words(&format!("train {settings}")));
    project.ok(&words(&format!(
        "predict model.ini ids.dat -o rows.dat {settings}"
    )));
    project.read_floats("rows.dat")
}

#[test]
fn the_size_of_a_table_changes_no_result() {
    for settings in [
        "",
        "--set Model.clip_grad_by_norm=0.1",
        "--set Optimizer.type=adam",
        "--set Optimizer.type=adam --set Optimizer.lazy=true",
        "--set Optimizer.type=adamw --set Optimizer.lazy=true",
        "--set Optimizer.momentum=0.9 --set Optimizer.lazy=true",
    ] {
        let small = trained_rows(12, settings);
        assert!(small[..33].iter().all(|&it| it != 1.0), "{settings}");
        assert_close(&trained_rows(5000, settings), &small, 1e-5);
    }
}

#[test]
fn a_lazy_optimizer_moves_a_row_only_in_the_steps_that_use_it() {
    let settings = "--set Optimizer.type=adam --set Optimizer.epsilon=1e-12 --set Model.epochs=1";
    let moved = |lazy: bool| {
        let rows = trained_rows(5000, &format!("{settings} --set Optimizer.lazy={lazy}"));
        Vec::from_iter(rows[18..33].iter().map(|it| (it - 1.0).abs()))
    };
    // Adam's first step is as long as the rate.
    assert_close(&moved(true), &[0.05; 15], 1e-4);
    assert!(moved(false).iter().all(|&distance| distance > 0.1));
}

#[test]
fn the_gradient_of_a_large_table_is_never_whole() {
    let planned = |in_dim: usize| {
        let line = format!("inspect --set table.in_dim={in_dim} --set table.out_dim=64");
        project().json(&words(&line))[0]["training_memory_bytes"]
            .as_u64()
            .unwrap()
    };
    assert!(planned(110_000) - planned(10_000) < 100_000 * 64 * 4 * 11 / 10);
}
