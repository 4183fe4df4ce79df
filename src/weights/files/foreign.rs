//! A store's weights as the tensors of the pretrained model that they came from, for other programs.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ndarray::{ArrayView, ArrayView2};
use safetensors::Dtype;

use super::archive::{self, Archive, Entry};
use super::pytorch::{self, Layout, Modules};
use super::shards::{Pretrained, open_all, shard_paths};
use crate::diagnostic::write_atomically;
use crate::weights::{Role, Store, Weight};

const PRODUCER: (&str, &str) = ("producer", "trainer");
const NOTE_KEY: &str = "trainer.note";

/// Its values are made when they are asked for, so that one tensor at a time is in memory.
pub struct ForeignTensor<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: Box<dyn Fn() -> Result<Vec<f32>> + 'a>,
}

pub struct Foreign<'a> {
    pub store: &'a Store,
    modules: Modules<'a>,
    root: &'a str,
    by_name: HashMap<&'a str, &'a Weight>,
}

impl Foreign<'_> {
    pub fn with<T>(
        store: &Store,
        base: &Pretrained,
        work: impl FnOnce(&Foreign) -> Result<T>,
    ) -> Result<T> {
        let paths = shard_paths(&base.folder)?;
        let archives = open_all(&paths)?;
        let by_name = store
            .weights
            .iter()
            .map(|it| (&*it.spec.name, it))
            .collect();
        work(&Foreign {
            store,
            modules: Modules::new(&archives, &base.root),
            root: &base.root,
            by_name,
        })
    }

    /// As the base spells it, and with the root if its layer has that.
    pub fn name(&self, weight: &Weight) -> Result<String> {
        let spec = &weight.spec;
        let usual = pytorch::usual_name(spec)
            .with_context(|| format!("`{}` has no name in PyTorch", spec.name))?;
        let root = if usual.starts_with(self.root) {
            self.root
        } else {
            ""
        };
        Ok(match self.modules.find(spec) {
            Some(source) => format!("{root}{}", self.modules.without_root(&source.tensor)),
            None => usual,
        })
    }

    /// The LoRA matrices A and B beside a weight.
    pub fn pair(&self, weight: &Weight) -> Option<[&Weight; 2]> {
        let stem = weight.spec.name.strip_suffix("weight")?;
        let [a, b] =
            ["A", "B"].map(|side| self.by_name.get(&*format!("{stem}lora{side}")).copied());
        Some([a?, b?])
    }

    /// In the order of its spec, with any LoRA pair added in.
    pub fn merged(&self, weight: &Weight) -> Result<Vec<f32>> {
        let mut values = weight.to_floats().into_owned();
        if let Some([a, b]) = self.pair(weight) {
            let (down, up) = (a.to_floats(), b.to_floats());
            let down = ArrayView2::from_shape(a.spec.matrix_shape(), &down)?;
            let change = down.dot(&ArrayView2::from_shape(b.spec.matrix_shape(), &up)?);
            let scale = a.spec.pretrained.lora_alpha as f32 / down.ncols() as f32;
            values
                .iter_mut()
                .zip(&change)
                .for_each(|(value, change)| *value += scale * change);
        }
        Ok(values)
    }

    /// All weights but LoRA's own.
    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.store
            .weights
            .iter()
            .filter(|it| it.spec.role != Role::Adapter)
    }

    /// Merged, and laid out as PyTorch has it.
    pub fn tensor<'a>(&'a self, weight: &'a Weight) -> Result<ForeignTensor<'a>> {
        let (spec, name) = (&weight.spec, self.name(weight)?);
        let Layout {
            view,
            axes,
            mut shape,
        } = pytorch::layout(spec, &[]);
        let mut longer = None;
        if let Some(source) = self.modules.find(spec) {
            let found = self.unchanged(&source.tensor)?;
            if source.cut_from.is_some() {
                (shape, longer) = (found.shape.clone(), Some(found));
            } else if source.shape.iter().product::<usize>() == spec.size() {
                ensure!(
                    source.shape == found.shape && source.addend.is_none(),
                    "`{}` is only a part of `{name}`",
                    spec.name
                );
                shape = found.shape;
            }
        }
        let values = Box::new(move || {
            let own = self.merged(weight)?;
            let own = ArrayView::from_shape(&*view, &own)?.permuted_axes(&*axes);
            let mut values = longer
                .as_ref()
                .map_or_else(|| Ok(vec![0.0; own.len()]), |it| (it.values)())?;
            values
                .iter_mut()
                .zip(&own)
                .for_each(|(value, own)| *value = *own);
            Ok(values)
        });
        Ok(ForeignTensor {
            name,
            shape,
            values,
        })
    }

    pub fn base_names(&self) -> Vec<String> {
        self.modules.names()
    }

    /// One of the base's own.
    pub fn unchanged(&self, name: &str) -> Result<ForeignTensor<'_>> {
        let (archive, own_name) = (self.modules.archive_of(name)?, name.to_owned());
        let shape = archive.info(name).map_or(Vec::new(), |it| it.shape.clone());
        let size = shape.iter().product();
        let values = Box::new(move || archive.floats(&own_name, 0, &[0])?.read(&[size]));
        Ok(ForeignTensor {
            name: self.modules.without_root(name).to_owned(),
            shape,
            values,
        })
    }
}

/// As F32, which loses nothing of a small change to a 16-bit weight.
/// Other programs pass over the `note`.
pub fn save_tensors(path: &Path, tensors: Vec<ForeignTensor>, note: Option<&str>) -> Result<()> {
    let entries = tensors.into_iter().map(
        |ForeignTensor {
             name,
             shape,
             values,
         }| Entry {
            name,
            dtype: Dtype::F32,
            shape,
            write: Box::new(move |out: &mut dyn Write| {
                Ok(out.write_all(bytemuck::cast_slice(&values()?))?)
            }),
        },
    );
    let (entries, texts) = (
        Vec::from_iter(entries),
        BTreeMap::from_iter(
            [("format", "pt"), PRODUCER]
                .into_iter()
                .chain(note.map(|it| (NOTE_KEY, it))),
        ),
    );
    write_atomically(path, |out| archive::write_plain(out, &entries, texts))
}

/// Whether `save_tensors` wrote this file.
pub fn is_export(path: &Path) -> bool {
    Archive::open(path.into()).is_ok_and(|it| it.text(PRODUCER.0) == Some(PRODUCER.1))
}

pub fn note_of_export(path: &Path) -> Result<Option<String>> {
    Ok(Archive::open(path.into())?
        .text(NOTE_KEY)
        .map(str::to_owned))
}
