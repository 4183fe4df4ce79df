use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::diagnostic::Input;
use crate::weights::spec::{InBin, InPretrained};
use crate::weights::{Initializer, Role, Store, TensorType, WeightSpec};

const ADAM: &[&str] = &["m", "v"];
const PROGRESS: Progress = Progress {
    epoch: 3,
    steps: 70,
};
/// From the file, after checking that its bytes in memory give the same.
fn load(path: &Path, specs: &[WeightSpec], options: &LoadOptions) -> anyhow::Result<Loaded> {
    let bytes = std::fs::read(path).unwrap();
    let [on_disk, in_memory] = [path.into(), Input::in_memory(path, &bytes)]
        .map(|input| super::load(input, specs, options));
    assert!(
        on_disk.as_ref().map(|it| &it.store).ok() == in_memory.as_ref().map(|it| &it.store).ok()
    );
    on_disk
}

const WITH_STATE: LoadOptions = LoadOptions {
    seed: 0,
    allow_new: false,
    state_names: ADAM,
    adapter: None,
    is_trial: false,
    pretrained: None,
};
const FOR_TRAINING: LoadOptions = LoadOptions {
    allow_new: true,
    state_names: &[],
    ..WITH_STATE
};

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> PathBuf {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    /// A file as PyTorch would write it, where each tensor counts up from 0.
    fn foreign(&self, tensors: &[(&str, &[usize])]) -> PathBuf {
        let values = counting(
            tensors
                .iter()
                .map(|(_, shape)| shape.iter().product())
                .max()
                .unwrap(),
        );
        let views = tensors.iter().map(|&(name, shape)| {
            let bytes = bytemuck::cast_slice(&values[..shape.iter().product()]);
            (
                name,
                TensorView::new(Dtype::F32, shape.to_vec(), bytes).unwrap(),
            )
        });
        self.write(
            "foreign.safetensors",
            &safetensors::serialize(views, None).unwrap(),
        )
    }
}

fn counting(count: usize) -> Vec<f32> {
    (0..count).map(|index| index as f32).collect()
}

fn spec(name: &str, shape: &[usize], role: Role) -> WeightSpec {
    WeightSpec::new(name, shape, role, Initializer::HeUniform)
}

fn frozen(spec: WeightSpec, dtype: TensorType) -> WeightSpec {
    WeightSpec {
        dtype,
        trainable: false,
        bin: InBin::default(),
        ..spec
    }
}

fn filter(shape: &[usize]) -> WeightSpec {
    spec("conv/filter", shape, Role::Kernel).with_file_axes(&[3, 2, 0, 1])
}

fn head(classes: usize) -> [WeightSpec; 2] {
    let weights = [
        spec("out/weight", &[4, classes], Role::Kernel),
        spec("out/bias", &[classes], Role::Bias),
    ];
    weights.map(|spec| WeightSpec {
        pretrained: InPretrained {
            in_head: true,
            ..Default::default()
        },
        ..spec
    })
}

fn small_model() -> Vec<WeightSpec> {
    let trunk = [
        filter(&[2, 1, 3, 4]),
        spec("norm/moving_mean", &[4], Role::Statistic),
        frozen(
            spec("words/Embedding", &[2, 32], Role::Table),
            TensorType::Q4_0,
        ),
        frozen(
            spec("dense/weight", &[3, 4], Role::Kernel),
            TensorType::Uint8,
        ),
    ];
    trunk.into_iter().chain(head(2)).collect()
}

/// A store whose values depend on no random generator.
fn trained(specs: &[WeightSpec]) -> Store {
    let ramp = |spec: &WeightSpec| WeightSpec {
        initializer: Initializer::Values(counting(spec.size()).into()),
        ..spec.clone()
    };
    let mut store = Store::initialize(&specs.iter().map(ramp).collect::<Vec<_>>(), 0).unwrap();
    store.allocate_state(2);
    for (weight, spec) in store.weights.iter_mut().zip(specs) {
        weight.spec = spec.clone();
        for (slot, values) in weight.state.iter_mut().enumerate() {
            values
                .iter_mut()
                .zip(1..)
                .for_each(|(value, index)| *value = (index << slot) as f32 / 8.0);
        }
    }
    store
}

#[track_caller]
fn refused(path: &Path, specs: &[WeightSpec], options: &LoadOptions, causes: &[&str]) {
    let message = format!("{:#}", load(path, specs, options).unwrap_err());
    assert!(
        causes.iter().all(|cause| message.contains(cause)),
        "{message}"
    );
}

#[test]
fn a_checkpoint_of_each_version_loads_and_the_latest_is_written_alike() {
    let fixture = include_bytes!("version_2.safetensors");
    let (folder, store, metadata) = (Folder::new(), trained(&small_model()), json!({"epoch": 3}));
    let path = folder.path("new.safetensors");
    save_checkpoint(&path, &store, ADAM, &metadata).unwrap();
    assert_eq!(fs::read(path).unwrap(), fixture);

    for (version, bytes) in [
        (1, &include_bytes!("version_1.safetensors")[..]),
        (2, fixture),
    ] {
        let path = folder.write("old.safetensors", bytes);
        let loaded = load(&path, &small_model(), &WITH_STATE).unwrap();
        assert_eq!(loaded.store, store);
        assert!(loaded.has_state && loaded.report.is_none());
        assert_eq!(
            read_metadata((&path).into()).unwrap(),
            Some((version, metadata.clone()))
        );
    }

    let tensors = SafeTensors::deserialize(fixture).unwrap();
    let filter = tensors.tensor("conv/filter").unwrap();
    assert_eq!(filter.shape(), [4, 3, 2, 1]);
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(filter.data());
    assert_eq!(values[..8], [0.0, 12.0, 4.0, 16.0, 8.0, 20.0, 1.0, 13.0]);
}

#[test]
fn every_type_keeps_its_bits_in_both_formats() {
    let folder = Folder::new();
    let (checkpoint, bin) = (folder.path("a.safetensors"), folder.path("a.bin"));
    let shapes = [
        spec("dense/weight", &[512, 16], Role::Kernel),
        spec("words/Embedding", &[5, 256], Role::Table),
        filter(&[2, 2, 64, 3]),
    ];
    for (dtype, variant) in TensorType::ALL
        .into_iter()
        .flat_map(|dtype| [(dtype, false), (dtype, true)])
    {
        for shape in &shapes {
            let specs = [WeightSpec {
                per_channel: variant,
                bin: InBin {
                    for_arm: variant,
                    moments: true,
                    position: 0,
                },
                ..frozen(shape.clone(), dtype)
            }];
            let store = Store::initialize(&specs, 1).unwrap();
            save_checkpoint(&checkpoint, &store, &[], &json!(null)).unwrap();
            assert!(
                load(&checkpoint, &specs, &FOR_TRAINING).unwrap().store == store,
                "{dtype}"
            );

            let undefined = dtype == TensorType::Qint4
                || dtype.is_quantized() && shape.name == "conv/filter"
                || dtype == TensorType::Q4K && shape.role == Role::Table;
            if let Err(error) = save_bin(&bin, &store, None, false) {
                assert!(
                    undefined && error.to_string().contains(dtype.name()),
                    "{error}"
                );
            } else {
                assert!(
                    !undefined && load(&bin, &specs, &FOR_TRAINING).unwrap().store == store,
                    "{dtype}"
                );
            }
        }
    }
}

#[test]
fn floats_are_quantized_while_they_load() {
    let folder = Folder::new();
    let (checkpoint, bin) = (folder.path("a.safetensors"), folder.path("a.bin"));
    // Each is larger than one band.
    let floats = [
        spec("dense/weight", &[512, 150], Role::Kernel),
        spec("words/Embedding", &[300, 256], Role::Table),
        filter(&[2, 2, 64, 300]),
        spec("up/filter", &[2, 2, 64, 3], Role::Kernel).with_file_axes(&[2, 3, 0, 1]),
    ];
    let store = Store::initialize(&floats, 1).unwrap();
    save_checkpoint(&checkpoint, &store, &[], &json!(null)).unwrap();
    save_bin(&bin, &store, None, false).unwrap();
    for dtype in TensorType::ALL {
        let specs = floats.clone().map(|spec| frozen(spec, dtype));
        let expected = Store::initialize(&specs, 1).unwrap();
        for path in [&checkpoint, &bin] {
            assert!(
                load(path, &specs, &FOR_TRAINING).unwrap().store == expected,
                "{dtype}"
            );
        }
    }
}

#[test]
fn a_bin_has_four_forms_and_no_other() {
    let (folder, mut specs) = (Folder::new(), small_model());
    specs[0].bin.position = 1;
    let (store, path) = (trained(&specs), folder.path("a.bin"));
    save_bin(&path, &store, Some(PROGRESS), true).unwrap();
    let full = fs::read(&path).unwrap();
    let loaded = load(&path, &specs, &WITH_STATE).unwrap();
    assert_eq!(
        (loaded.store, loaded.progress, loaded.has_state),
        (store.clone(), Some(PROGRESS), true)
    );

    let (weights, tail) = full.split_at(4 * 4 + 2 * 18 + (2 + 12 + 4 * 8) + 4 * 10 + 4 * 24);
    assert_eq!(
        weights[..16],
        *bytemuck::cast_slice::<f32, u8>(&counting(4))
    );
    assert_eq!((&tail[..4], tail.len()), (&b"adam"[..], 4 + 8 * 34 + 8));
    let trailer = &tail[tail.len() - 8..];
    for (tail, progress) in [
        (&[][..], None),
        (trailer, Some(PROGRESS)),
        (&[b"adam", trailer].concat(), Some(PROGRESS)),
    ] {
        let loaded = load(
            &folder.write("b.bin", &[weights, tail].concat()),
            &specs,
            &WITH_STATE,
        )
        .unwrap();
        assert_eq!((loaded.progress, loaded.has_state), (progress, false));
        assert_eq!(loaded.store.weights[0].values, store.weights[0].values);
    }
    let two_floats = bytemuck::cast_slice(&[0.5f32, 0.25]);
    for bytes in [
        &weights[..weights.len() - 4],
        &[weights, &[0; 12]].concat(),
        &[weights, two_floats].concat(),
        &full[..full.len() - 8],
    ] {
        refused(
            &folder.write("c.bin", bytes),
            &specs,
            &WITH_STATE,
            &["truncated"],
        );
    }

    specs[4] = frozen(specs[4].clone(), TensorType::Fp32);
    assert!(!load(&path, &specs, &WITH_STATE).unwrap().has_state);
}

#[test]
fn the_weights_of_another_model_are_refused() {
    let (folder, specs) = (Folder::new(), small_model());
    let path = folder.path("a.safetensors");
    save_checkpoint(&path, &trained(&specs), ADAM, &json!(null)).unwrap();
    refused(
        &path,
        &specs[1..],
        &WITH_STATE,
        &["another model", "conv/filter"],
    );
    refused(
        &path,
        &[filter(&[2, 1, 3, 5])],
        &FOR_TRAINING,
        &["[4, 3, 2, 1]", "[5, 3, 2, 1]"],
    );
    refused(
        &path,
        &[spec("other/bias", &[2], Role::Bias)],
        &FOR_TRAINING,
        &["another model", "other/bias"],
    );
    refused(
        &path,
        &[&specs[..4], &head(3)].concat(),
        &WITH_STATE,
        &["[4, 2]", "[4, 3]"],
    );
}

#[test]
fn a_pytorch_file_loads_under_a_new_head() {
    let folder = Folder::new();
    let path = folder.foreign(&[
        ("Conv.weight", &[4, 3, 2, 1]),
        ("out.weight", &[10, 4]),
        ("out.bias", &[10]),
        ("pool.bias", &[1]),
    ]);
    let with_head = |classes| [&[filter(&[2, 1, 3, 4])][..], &head(classes)].concat();
    let whole = load(&path, &with_head(10), &WITH_STATE).unwrap();
    assert_eq!(whole.store.weights[1].to_floats()[..3], [0.0, 4.0, 8.0]);
    assert_eq!(whole.report.unwrap().unused, ["pool.bias"]);
    for classes in [1, 3, 4] {
        let report = load(&path, &with_head(classes), &FOR_TRAINING)
            .unwrap()
            .report
            .unwrap();
        assert_eq!(report.loaded, ["conv/filter"]);
        assert_eq!(report.new, ["out/weight", "out/bias"]);
        assert_eq!(report.unused, ["out.bias", "out.weight", "pool.bias"]);
    }
    let mut specs = with_head(3);
    refused(&path, &specs, &WITH_STATE, &["[10, 4]", "[3, 4]"]);
    specs[1].trainable = false;
    refused(&path, &specs, &FOR_TRAINING, &["frozen", "out/weight"]);
    specs[1] = WeightSpec {
        pretrained: InPretrained {
            in_head: true,
            ..Default::default()
        },
        ..spec("out/weight", &[5, 3], Role::Kernel)
    };
    refused(&path, &specs, &FOR_TRAINING, &["[10, 4]", "[3, 5]"]);
}

#[test]
fn an_adapter_holds_what_training_changes() {
    let (folder, specs) = (Folder::new(), small_model());
    let (base, adapter) = (
        folder.path("base.safetensors"),
        folder.path("adapter.safetensors"),
    );
    let store = trained(&specs);
    let mut untuned = Store::initialize(&[&specs[..4], &head(7)].concat(), 0).unwrap();
    untuned.weights[2..4].clone_from_slice(&store.weights[2..4]);
    save_checkpoint(&base, &untuned, &[], &json!("base")).unwrap();
    save_adapter(&adapter, &store, None, &json!("tuned")).unwrap();
    assert_eq!(
        SafeTensors::deserialize(&fs::read(&adapter).unwrap())
            .unwrap()
            .len(),
        4
    );

    let options = LoadOptions {
        adapter: Some(&adapter),
        ..LoadOptions::default()
    };
    let loaded = load(&base, &specs, &options).unwrap();
    assert!(
        loaded
            .store
            .weights
            .iter()
            .zip(&store.weights)
            .all(|(a, b)| a.values == b.values)
    );
    refused(
        &base,
        &specs[1..],
        &options,
        &["adapter for another model", "conv/filter"],
    );
    refused(&adapter, &specs, &FOR_TRAINING, &["--adapter"]);
}

/// Flips bits of one byte, cuts the file, or lengthens it.
fn damage(bytes: &[u8], kind: u8, place: prop::sample::Index, bits: u8) -> Vec<u8> {
    let (mut bytes, place) = (bytes.to_vec(), place.index(bytes.len()));
    match kind {
        0 => bytes.truncate(place),
        1 => bytes.insert(place, bits),
        _ => bytes[place] ^= bits,
    }
    bytes
}

#[test]
fn damaged_files_are_refused_or_harmless() {
    let (folder, specs) = (Folder::new(), small_model());
    save_bin(
        &folder.path("a.bin"),
        &trained(&specs),
        Some(PROGRESS),
        true,
    )
    .unwrap();
    let bin = fs::read(folder.path("a.bin")).unwrap();
    let foreign =
        fs::read(folder.foreign(&[("conv.weight", &[4, 3, 2, 1]), ("out.bias", &[2])])).unwrap();
    let config = ProptestConfig {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest!(config, |(kind in 0..8u8, place: prop::sample::Index, bits in 1..=255u8)| {
        let write = |name, bytes| folder.write(name, &damage(bytes, kind, place, bits));
        let checkpoint = write("b.safetensors", include_bytes!("version_1.safetensors"));
        prop_assert!(load(&checkpoint, &specs, &FOR_TRAINING).is_err());
        // These two have no checksum, so a changed value may pass, but only as a number.
        for (path, specs) in [(write("b.bin", &bin), &specs[..]), (write("c.safetensors", &foreign), &specs[..1])] {
            if let Ok(loaded) = load(&path, specs, &WITH_STATE) {
                for weight in loaded.store.weights {
                    prop_assert!(weight.to_floats().iter().all(|value| value.is_finite()));
                }
            }
        }
    });
}
