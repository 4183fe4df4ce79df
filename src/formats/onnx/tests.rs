//! Graphs go out as bytes and come back, and the reference evaluator compares the two.

use super::{Description, Model, export, import};
use crate::formats::cases::{CASES, INPUT, graph_of, interface, outputs, samples};
use crate::ir::Builder;

#[test]
fn every_case_reads_back_at_any_batch_size_and_in_any_number_of_calls() {
    for &(name, case) in CASES {
        let mut ends = interface(&graph_of(case, 1), 1);
        ends.inputs[0].channels_last = false;
        let description = Description {
            name: name.to_owned(),
            ends: vec![String::new(); 2],
            feeding: Vec::new(),
            metadata: Vec::new(),
        };
        let constants = |_| unreachable!("the cases use constants");
        let bytes = export(
            &|rows| Ok(graph_of(case, rows)),
            &constants,
            &ends,
            description,
        );
        let file = Model::read(bytes.expect(name).into(), None).expect(name);
        for (batch, calls) in [(1, 1), (1, 3), (2, 2)] {
            let shape = [&[batch], &INPUT[..]].concat();
            let (one, _) = import(&file, &[shape], &[], false).expect(name);
            let all = one.graph.called(calls, Builder::input).expect(name);
            let given = samples(batch * calls);
            let expected = &outputs(&graph_of(case, batch * calls), &given)[0];
            let actual = &outputs(&all, &given)[0];
            assert_eq!(actual.len(), expected.len(), "{name}");
            for (actual, expected) in actual.iter().zip(expected) {
                let most = 1e-5 * (1.0 + expected.abs());
                assert!(
                    (actual - expected).abs() < most,
                    "{name}, {calls} calls of {batch}"
                );
            }
        }
    }
}
