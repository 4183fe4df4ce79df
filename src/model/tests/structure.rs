//! The shape of the lowered graph, and the order of the weights.

use super::*;

fn count(graph: &Graph, test: impl Fn(&Op) -> bool) -> usize {
    graph.nodes.iter().filter(|node| test(&node.op)).count()
}

#[test]
fn a_conv_net_transposes_only_its_input() {
    let model = model(
        "[Model];[x];type=input;input_shape=3:8:8;normalization=true;[a];type=conv2d;filters=4;kernel_size=3;padding=same;\
         [norm];type=batch_normalization;activation=relu;[b];type=depthwiseconv2d;filters=4;kernel_size=3;padding=same;\
         [sum];type=addition;input_layers=b,norm;[both];type=concat;axis=1;input_layers=sum,a;[drop];type=dropout;dropout_rate=0.1;\
         [pool];type=pooling2d;pooling=max;pool_size=2;[all];type=pooling2d;pooling=global_average;flatten=true;\
         [y];type=fully_connected;unit=2;[loss];type=mse",
    );
    for mode in [Mode::Infer, Mode::Train { batch: 2 }] {
        assert_eq!(
            count(&model.lower(mode, 2).unwrap(), |op| matches!(
                op,
                Op::Transpose(_)
            )),
            1
        );
    }
}

#[test]
fn ops_do_not_grow_with_the_time_steps() {
    let sizes = |steps: usize| {
        let start = format!("[Model];[x];type=input;input_shape={steps}:3");
        let unrolled = format!(
            "{start};[h];type=input;input_shape=2;[loop];backbone=cell.ini;input_layers=x,h;input_is_sequence=x;\
             unroll_for={steps};recurrent_input=cell(1);recurrent_output=cell;as_sequence=cell"
        );
        let cell = ("cell.ini", "[cell];type=grucell;unit=2");
        let models = [
            model(&format!("{start};[y];type=lstm;unit=2")),
            model_of(&[("model.ini", &unrolled), cell]),
        ];
        models.map(|model| {
            (
                model.weights.len(),
                model.lower(Mode::Infer, 2).unwrap().nodes.len(),
            )
        })
    };
    assert_eq!(sizes(200), sizes(2000));
    assert_eq!(sizes(200).map(|(weights, _)| weights), [4, 4]);
}

#[test]
fn a_shared_weight_lies_with_its_last_user_unless_it_is_frozen() {
    for (trainable, expected) in [
        (true, ["b/weight", "a/weight"]),
        (false, ["a/weight", "b/weight"]),
    ] {
        let dense = "type=fully_connected;unit=2;disable_bias=true";
        let text = format!(
            "[Model];[a];{dense};input_shape=2;trainable={trainable};[b];{dense};[c];{dense};shared_from=a;trainable={trainable}"
        );
        let weights = model(&text).weights;
        assert_eq!(
            Vec::from_iter(weights.iter().map(|spec| &*spec.name)),
            expected
        );
        assert!(
            weights
                .iter()
                .all(|spec| spec.bin.moments == (spec.name == "b/weight"))
        );
    }
}
