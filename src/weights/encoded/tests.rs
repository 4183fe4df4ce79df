use crate::weights::{Initializer, Role, Store, TensorType, Values, Weight, WeightSpec};

fn weight(shape: [usize; 2], role: Role, dtype: TensorType, per_channel: bool) -> Weight {
    let spec = WeightSpec {
        dtype,
        per_channel,
        trainable: false,
        ..WeightSpec::new("layer/weight", &shape, role, Initializer::HeNormal)
    };
    Store::initialize(&[spec], 3).unwrap().weights.remove(0)
}

/// Odd sizes, so that rows of 4-bit codes start in the middle of a byte.
const MATRICES: [([usize; 2], Role); 2] = [([512, 131], Role::Kernel), ([131, 512], Role::Table)];

fn norm(values: impl Iterator<Item = f32>) -> f32 {
    values.map(|value| value * value).sum::<f32>().sqrt()
}

#[test]
fn every_type_round_trips_within_its_error() {
    // Relative root-mean-square error on normal values. A step `s` gives `s / √12`, and the
    // largest of 67,000 values is about 4.5 deviations out.
    let limits = [
        (TensorType::Fp16, 2.5e-4),
        (TensorType::Qint4, 0.19),
        (TensorType::Qint8, 0.011),
        (TensorType::Qint16, 4.5e-5),
        (TensorType::Uint4, 0.19),
        (TensorType::Uint8, 0.011),
        (TensorType::Uint16, 4.5e-5),
        (TensorType::Uint32, 3e-7),
        (TensorType::Q4_0, 0.09),
        (TensorType::Q4K, 0.08),
        (TensorType::Q6K, 0.02),
    ];
    assert_eq!(limits.len() + 1, TensorType::ALL.len());
    for (shape, role) in MATRICES {
        let exact = weight(shape, role, TensorType::Fp32, true);
        let exact = exact.to_floats();
        for (dtype, limit) in limits {
            let [whole, per_channel] = [false, true].map(|per_channel| {
                let encoded = weight(shape, role, dtype, per_channel);
                assert!(matches!(encoded.values, Values::Encoded(_)));
                let values = encoded.to_floats();
                norm(values.iter().zip(&*exact).map(|(a, b)| a - b)) / norm(exact.iter().copied())
            });
            println!("{dtype} {role:?}: {whole:.1e} per tensor, {per_channel:.1e} per channel");
            assert!(whole < limit, "{dtype} {role:?}: {whole}");
            assert!(
                per_channel <= whole,
                "{dtype} {role:?}: {per_channel} per channel"
            );
        }
    }
}

#[test]
fn any_rectangle_expands_like_the_whole() {
    let mut random = fastrand::Rng::with_seed(5);
    for (shape, role) in MATRICES {
        for dtype in &TensorType::ALL[1..] {
            let weight = weight(shape, role, *dtype, true);
            let whole = weight.to_floats();
            let Values::Encoded(encoded) = &weight.values else {
                panic!("{dtype} is not encoded")
            };
            for _ in 0..20 {
                let [rows, columns] = shape.map(|size| {
                    let start = random.usize(..size);
                    start..random.usize(start..=size)
                });
                let stride = columns.len() + 3;
                let mut out = vec![9.0; rows.len() * stride];
                encoded.expand(rows.clone(), columns.clone(), &mut out, stride);
                for (row, line) in rows.zip(out.chunks(stride)) {
                    let (values, gap) = line.split_at(columns.len());
                    assert_eq!(values, &whole[row * shape[1]..][columns.clone()], "{dtype}");
                    assert_eq!(gap, [9.0; 3]);
                }
            }
        }
    }
}

#[test]
fn constant_matrices_survive() {
    for constant in [0.0f32, 0.75, -0.75] {
        for dtype in TensorType::ALL {
            let initializer = Initializer::Values(vec![constant; 512].into());
            let spec = WeightSpec {
                dtype,
                trainable: false,
                ..WeightSpec::new("layer/weight", &[256, 2], Role::Kernel, initializer)
            };
            for value in Weight::initialize(&spec, 0).to_floats().iter() {
                assert!(
                    (value - constant).abs() <= constant.abs() / 14.0,
                    "{dtype}: {value}"
                );
            }
        }
    }
}
