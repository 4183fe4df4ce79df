//! Random networks on the CPU. In tests, the executor fills every dead buffer with NaN.

use super::{instruction_sets, kernels, setup, setup_with};
use crate::engine::cpu::rewrites::Kernel;
use crate::engine::strategy::Strategy;
use crate::engine::tests::harness::{Case, optimizer};
use crate::engine::tests::networks::{graph_count, network};

const BATCH: usize = 3;

#[test]
fn random_networks_match_the_reference() {
    let (sets, recomputations) = (
        instruction_sets(),
        Strategy::recomputations(BATCH).collect::<Vec<_>>(),
    );
    for seed in 0..graph_count(150) {
        let plain = setup(sets[seed % sets.len()], 1);
        let mut setups = [plain.clone(), plain.clone(), plain.clone(), plain];
        setups[1].options.reuse_buffers = false;
        setups[2].strategy = Some(Strategy {
            rows: 2,
            tracks: 1 + seed % 2,
            recompute: None,
        });
        setups[3].strategy = Some(recomputations[seed % recomputations.len()]);
        Case::new(&format!("network {seed}"), seed as u64, BATCH, &network).check(&setups);
    }
}

#[test]
fn random_networks_match_the_reference_in_sweeps() {
    let (sets, count, mut swept) = (instruction_sets(), graph_count(150) / 3, 0);
    let (folder, adam) = (tempfile::tempdir().unwrap(), optimizer(&[("type", "adam")]));
    for seed in 0..count {
        let large = [8, 256, 1024][seed / 3 % 3];
        let mut setup = setup_with(sets[seed % sets.len()], 1 + seed % 3, large);
        let batch = [8, 16, 9, 1][seed / 9 % 4];
        setup.strategy = Strategy::splits(batch).next();
        let case = Case::new(&format!("network {seed}"), seed as u64, batch, &network);
        let is_sweep = |kernel: &Kernel| matches!(kernel, Kernel::Sweep(_));
        swept += usize::from(kernels(&case, large).iter().any(is_sweep));
        let mut swapping = setup.clone();
        swapping.options.swap_folder = Some(folder.path().to_owned());
        swapping.options.threads = 7;
        let step = |setup| case.step(&adam, setup).unwrap();
        assert!(step(&setup) == step(&swapping), "{}", case.name);
        case.check(&[setup]);
    }
    assert!(2 * swept > count, "{swept} of {count} had a sweep");
}
