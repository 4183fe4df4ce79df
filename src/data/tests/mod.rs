//! Files in, the model's values out.

mod arrays;
mod augmentation;
#[cfg(feature = "sound")]
mod clips;
mod damaged;
mod loading;
#[cfg(feature = "pictures")]
mod media;
mod signals;
mod splits;
mod table_forms;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use super::{Fitted, Loader, Set, Sets, parse_section};
use crate::model::{Extensions, Model};

/// A folder with a model of one dense layer.
struct Project {
    folder: TempDir,
    input_shape: &'static str,
    /// The dense layer's units: several are classes, unless `loss` says otherwise.
    units: usize,
    loss: &'static str,
}

/// A sample's values, by port.
type Sample = Vec<Vec<f32>>;

impl Project {
    fn new(input_shape: &'static str, units: usize) -> Self {
        let loss = if units > 1 { "cross_softmax" } else { "mse" };
        Self {
            folder: TempDir::new().unwrap(),
            input_shape,
            units,
            loss,
        }
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// `keys` are those of `[train_set]`, separated by slashes with spaces around them.
    fn model(&self, keys: &str) -> Result<Model> {
        let Self {
            input_shape,
            units,
            loss,
            ..
        } = self;
        let ini = format!(
            "[Model] / batch_size = 4 / [train_set] / {keys} / [x] / type = input / \
             input_shape = {input_shape} / \
             flatten = true / [dense] / type = fully_connected / unit = {units} / [out] / type = {loss}"
        );
        load(&self.write("model.ini", ini.replace(" / ", "\n")))
    }

    fn open(&self, keys: &str) -> Result<Sets> {
        Sets::open(&self.model(keys)?)
    }

    #[track_caller]
    fn samples(&self, keys: &str) -> Vec<Sample> {
        samples(&self.open(keys).unwrap().train)
    }

    fn predict(&self, path: PathBuf, fitted: &Fitted) -> Result<Set> {
        Set::for_prediction(None, &self.model("type = random")?.inputs, &[path], fitted)
    }
}

fn load(path: &Path) -> Result<Model> {
    let extensions = Extensions {
        model_keys: &[],
        data_section: parse_section,
    };
    Model::load(path.into(), &[], &extensions, Default::default())
}

fn samples(set: &Set) -> Vec<Sample> {
    drain(set, set.in_order(3))
}

fn drain(set: &Set, mut loader: Loader) -> Vec<Sample> {
    let mut samples = Vec::new();
    while let Some(rows) = loader.advance().unwrap() {
        for row in 0..rows {
            let mut sample: Sample = set
                .ports
                .all()
                .map(|port| vec![f32::NAN; port.size()])
                .collect();
            let mut slots: Vec<_> = sample.iter_mut().map(Vec::as_mut_slice).collect();
            loader.fill(row..row + 1, &mut slots).unwrap();
            samples.push(sample);
        }
    }
    samples
}

/// One port of every sample.
fn port(samples: &[Sample], port: usize) -> Vec<Vec<f32>> {
    samples.iter().map(|sample| sample[port].clone()).collect()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, causes: &[&str]) {
    let message = format!("{:#}", result.err().expect("it was accepted"));
    for cause in causes {
        assert!(message.contains(cause), "no {cause:?} in: {message}");
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    let mut encoder = flate2::read::GzEncoder::new(bytes, flate2::Compression::fast());
    std::io::copy(&mut encoder, &mut packed).unwrap();
    packed
}

fn idx(shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sides = shape.iter().flat_map(|side| side.to_be_bytes());
    [0, 0, 8, shape.len() as u8]
        .into_iter()
        .chain(sides)
        .chain(values.iter().copied())
        .collect()
}

fn npy(dtype: &str, fortran_order: &str, shape: &str, values: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{dtype}', 'fortran_order': {fortran_order}, 'shape': {shape}, }}\n");
    [
        b"\x93NUMPY\x01\x00",
        &(header.len() as u16).to_le_bytes()[..],
        header.as_bytes(),
        values,
    ]
    .concat()
}

#[cfg(feature = "pictures")]
fn png(width: u32, height: u32, pixel: impl Fn(u32, u32) -> [u8; 4]) -> Vec<u8> {
    let image = image::RgbaImage::from_fn(width, height, |x, y| pixel(x, y).into());
    let mut bytes = std::io::Cursor::new(Vec::new());
    image.write_to(&mut bytes, image::ImageFormat::Png).unwrap();
    bytes.into_inner()
}

#[cfg(feature = "sound")]
fn wav(sample_rate: u32, channels: u16, samples: &[i16]) -> Vec<u8> {
    let format = clips::Format {
        sample_rate,
        channels,
        ..clips::PCM
    };
    format.file(bytemuck::cast_slice(samples))
}
