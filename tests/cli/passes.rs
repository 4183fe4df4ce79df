//! The passes: a model file in, a dump out.

use crate::Project;

/// A project whose files are written with `;` for each line break. The first is `model.ini`.
pub fn project(model: &str, others: &[(&str, &str)]) -> Project {
    let project = Project::with_model(&model.replace(';', "\n"));
    for (name, text) in others {
        project.write(name, text.replace(';', "\n"));
    }
    project
}

#[track_caller]
fn assert_after(project: &Project, pass: &str, expected: &[&str]) {
    let dump = project.ok(&["inspect", "--after", pass]).stdout;
    assert_eq!(Vec::from_iter(dump.lines()), expected);
}

#[test]
fn keys_become_layers_and_the_later_branch_runs_first() {
    let project = project(
        "[Model];loss=cross;[x];type=input;input_shape=2:2;activation=relu;flatten=true;[a];type=sin;\
         [b];type=cos;input_layers=x;[sum];type=addition;input_layers=a,b;activation=softmax",
        &[],
    );
    assert_after(
        &project,
        "parse",
        &[
            "x = input()",
            "a = sin()",
            "b = cos(x)",
            "sum = addition(a, b)",
        ],
    );
    let sorted = [
        "x = input()",
        "x/activation_realized = activation(x)",
        "x/flatten_realized = flatten(x/activation_realized)",
        "x/generated_out_0 = multiout(x/flatten_realized)",
        "b = cos(x/generated_out_0(1))",
        "a = sin(x/generated_out_0)",
        "sum = addition(a, b)",
        "cross_softmax0 = cross_softmax(sum)",
    ];
    assert_after(&project, "sort", &sorted);
}

#[test]
fn each_copy_of_a_nested_backbone_keeps_its_own_connections() {
    let project = project(
        "[Model];[x];type=input;input_shape=2;[pair];backbone=parts/pair.ini;[y];type=add;input_layers=pair,sum",
        &[
            (
                "parts/pair.ini",
                "[Model];epochs=9;[one];backbone=block.ini;[two];backbone=block.ini",
            ),
            (
                "parts/block.ini",
                "[in];type=identity;[f];type=sin;[sum];type=add;input_layers=f,in",
            ),
        ],
    );
    let spliced = [
        "x = input()",
        "in = identity(x)",
        "f = sin(in)",
        "sum = add(f, in)",
        "in0 = identity(sum)",
        "f1 = sin(in0)",
        "sum2 = add(f1, in0)",
        "y = add(sum2, sum)",
    ];
    assert_after(&project, "previous_input", &spliced);
}

#[test]
fn a_cell_is_copied_per_step_without_its_placeholders() {
    let project = project(
        "[Model];[x];type=input;input_shape=2:3;[h];type=input;input_shape=4;[r];backbone=cell.ini;input_layers=x,h;\
         start_layers=c,c(1);unroll_for=2;input_is_sequence=x;recurrent_input=c(1);recurrent_output=out;as_sequence=out;[y];type=flatten",
        &[(
            "cell.ini",
            "[p];type=input;input_shape=3;[c];type=rnncell;unit=4;input_layers=p,p;[out];type=sin",
        )],
    );
    let unrolled = [
        "x = input()",
        "h = input()",
        "r/x/rows_0 = split(x)",
        "r/c/0 = rnncell(r/x/rows_0, h)",
        "r/out/0 = sin(r/c/0)",
        "r/c/1 = rnncell(r/x/rows_0(1), r/out/0) shared_from r/c/0",
        "r/out/1 = sin(r/c/1) shared_from r/out/0",
        "r/out/concat_0 = concat(r/out/0, r/out/1)",
        "r/out = identity(r/out/concat_0)",
        "y = flatten(r/out)",
    ];
    assert_after(&project, "recurrent", &unrolled);
    project.fails(
        &["inspect", "--set", "r.unroll_for=3"],
        &["3 steps need an input with 3 rows"],
    );
    project.fails(
        &["inspect", "--set", "r.start_layers=c"],
        &["`start_layers` lists 1, but `input_layers` lists 2"],
    );
    project.fails(
        &["inspect", "--set", "r.recurrent_output=ouf"],
        &["did you mean `out`"],
    );
}

#[test]
fn a_block_that_holds_a_loop_can_be_used_twice() {
    let project = project(
        "[Model];[x];type=input;input_shape=2;[a];backbone=block.ini;[b];backbone=block.ini",
        &[
            (
                "block.ini",
                "[r];backbone=cell.ini;unroll_for=2;recurrent_input=fc;recurrent_output=fc;[f];type=sin;input_layers=r/fc",
            ),
            ("cell.ini", "[fc];type=fully_connected;unit=2"),
        ],
    );
    let report = &project.json(&["inspect"])[0];
    assert_eq!(report["parameters"], 12);
    assert_eq!(report["layers"][8]["inputs"][0], "r0/fc");
}
