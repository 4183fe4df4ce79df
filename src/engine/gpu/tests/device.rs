//! Steps that are not waited for, and a device that fails.

use super::{Gpu, Runner, connect, within};
use crate::diagnostic::Failure;
use crate::engine::gpu::Limits;
use crate::engine::interface::{Batch, Engine};
use crate::engine::tests::harness::{Case, Net};
use crate::engine::tests::promises::momentum;

fn dense(net: &mut Net) -> anyhow::Result<crate::ir::Id> {
    let (x, kernel) = (net.input(&[6])?, net.weight(&[6, 3])?);
    net.b.matmul(x, kernel)
}

#[test]
fn a_step_that_was_started_behind_a_bad_one_changes_nothing() {
    let Some(setup) = within(Limits::default()) else {
        return;
    };
    let (case, optimizer, mut engine) =
        (Case::new("dense", 0, 4, &dense), momentum(), setup.engine());
    let (training, mut store) = (
        case.training(&optimizer, &setup).unwrap(),
        case.store(&optimizer),
    );
    let good = Batch {
        share: training.share,
        fill: &case.fill(),
        knobs: &|knob| optimizer.knob(knob, 0),
        seed: 0,
        steps: 0,
    };
    let bad = Batch {
        fill: &|_, slots| {
            slots.iter_mut().for_each(|slot| slot.fill(f32::NAN));
            Ok(())
        },
        ..good
    };
    let device = engine.device().unwrap();
    for batch in [&bad, &good] {
        device.start(&training.plan, &store, batch).unwrap();
    }
    assert!(!device.finish().unwrap().is_applied);
    device.fetch(&mut store).unwrap();
    assert_eq!(store, case.store(&optimizer));
    assert_eq!(device.traffic().submissions, 2);

    assert!(
        engine
            .train(&training.plan, &mut store, &good)
            .unwrap()
            .is_applied
    );
    engine.device().unwrap().fetch(&mut store).unwrap();
    assert_eq!(store, case.step(&optimizer, &setup).unwrap().1);
}

#[test]
fn a_lost_device_is_an_error() {
    let (Some(mut connection), Some(setup)) = (connect(), within(Limits::default())) else {
        return;
    };
    connection.limits = Limits::default();
    let (case, device) = (Case::new("dense", 0, 4, &dense), connection.device.clone());
    let mut engine: Box<dyn Engine> = Box::new(Gpu {
        runner: Runner::new(connection),
    });
    case.attempt(&mut *engine, &momentum(), &setup, 1.0)
        .unwrap();
    device.destroy();
    let error = case
        .attempt(&mut *engine, &momentum(), &setup, 1.0)
        .err()
        .unwrap();
    assert!(
        matches!(error.downcast_ref(), Some(Failure::Device(text)) if text.contains("lost")),
        "{error}"
    );
}
