//! `--gguf`: a language model under the names and settings that its family gives for llama.cpp.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ndarray::ArrayView2;

use super::Tuned;
use crate::config::Section;
use crate::diagnostic::write_atomically;
use crate::formats::gguf::{self, Encoding, Setting, Tensor, describe_tokenizer};
use crate::formats::huggingface::Tokenizer;
use crate::run::export::GgufType;
use crate::run::generate::{chat_of, takes_chats};
use crate::weights::{Foreign, Initializer, Role, Store, WeightSpec};

/// Where a tensor's values come from.
enum Origin {
    /// By its index. The rows of a head of this width are interleaved, for llama.cpp turns neighbours together.
    Weight(usize, Option<usize>),
    Constant(Vec<f32>),
}

/// Gives the weights that the file reads back as, held as `specs` says.
pub fn write(
    path: &Path,
    tuned: Tuned,
    foreign: &Foreign,
    dtype: GgufType,
    specs: &[WeightSpec],
) -> Result<Store> {
    let (encoding, file_type) = match dtype {
        GgufType::F16 => (Encoding::F16, 1),
        GgufType::Q8_0 => (Encoding::Q8_0, 7),
        GgufType::Q4_0 => (Encoding::Q4_0, 2),
    };
    let settings = settings(tuned, file_type)?;
    let (tensors, origins): (Vec<_>, Vec<_>) =
        tensors(tuned, foreign, encoding)?.into_iter().unzip();
    let values = |index: usize| match &origins[index] {
        &Origin::Weight(weight, head) => {
            let weight = &foreign.store.weights[weight];
            let rows = turned(
                foreign.merged(weight)?,
                &weight.spec,
                weight.spec.matrix_shape(),
            )?;
            regrouped(
                rows,
                tensors[index].shape[0],
                head.map(|width| [2, width / 2]),
            )
        }
        Origin::Constant(values) => Ok(values.clone()),
    };
    write_atomically(path, |out| gguf::write(out, &settings, &tensors, values))?;

    let empty = specs.iter().map(|spec| WeightSpec {
        initializer: Initializer::Zeros,
        ..spec.clone()
    });
    let mut store = Store::initialize(&Vec::from_iter(empty), 0)?;
    gguf::read_back(path, &tensors, |index, found| {
        let (
            Tensor {
                name,
                shape,
                encoding,
            },
            wanted,
        ) = (&tensors[index], values(index)?);
        let is_close = |(found, wanted): (&[f32], &[f32])| {
            let allowed =
                wanted.iter().fold(1e-4, |most, it| it.abs().max(most)) * encoding.precision();
            found
                .iter()
                .zip(wanted)
                .all(|(a, b)| (a - b).abs() <= allowed)
        };
        let width = shape[shape.len() - 1];
        ensure!(
            found.len() == wanted.len()
                && found.chunks(width).zip(wanted.chunks(width)).all(is_close),
            "`{name}` does not fit {encoding:?}"
        );
        let Origin::Weight(weight, head) = origins[index] else {
            return Ok(());
        };
        let (rows, [inputs, outputs]) = (
            regrouped(found, shape[0], head.map(|width| [width / 2, 2]))?,
            specs[weight].matrix_shape(),
        );
        store.weights[weight].copy_in(&turned(rows, &specs[weight], [outputs, inputs])?)
    })
    .context("the export does not read back, so nothing was written")?;
    Ok(store)
}

/// llama.cpp's matrices have a row for each output, and ours one for each input.
fn turned(values: Vec<f32>, spec: &WeightSpec, shape: [usize; 2]) -> Result<Vec<f32>> {
    Ok(match spec.role {
        Role::Kernel => ArrayView2::from_shape(shape, &values)?
            .t()
            .iter()
            .copied()
            .collect(),
        _ => values,
    })
}

/// Takes each head's rows as a grid of this shape, and transposes that.
fn regrouped(values: Vec<f32>, rows: usize, grid: Option<[usize; 2]>) -> Result<Vec<f32>> {
    let Some([down, across]) = grid else {
        return Ok(values);
    };
    let heads = rows.checked_div(down * across).unwrap_or(0);
    let heads =
        ndarray::ArrayView4::from_shape([heads, down, across, values.len() / rows], &values)?;
    Ok(heads.permuted_axes([0, 2, 1, 3]).iter().copied().collect())
}

fn settings(
    Tuned {
        model,
        base,
        family,
        fitted,
    }: Tuned,
    file_type: u32,
) -> Result<Vec<(String, Setting)>> {
    let own = family.section("gguf").context(
        "only a language model can be written as GGUF; for this one, use --tflite or --hf",
    )?;
    if let Some(refusal) = own.get("refusal") {
        bail!(
            "{} cannot be written as GGUF: {}",
            base.folder.name,
            refusal.value
        );
    }
    let (chat, vocabulary) = (
        chat_of(model, fitted)?,
        model.language_model()?.1.vocabulary,
    );
    let mut settings = describe_tokenizer(&chat, &Tokenizer::file(&base.folder)?, vocabulary)?;
    let name = base
        .folder
        .name
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    let mut general = vec![
        ("general.name", Setting::Text(name.to_owned())),
        ("general.file_type", Setting::Whole(file_type)),
        ("general.quantization_version", Setting::Whole(2)),
    ];
    general.extend(
        takes_chats(&chat, fitted)
            .then_some(("tokenizer.chat_template", Setting::Text(chat.template_text))),
    );
    let written = own
        .entries
        .iter()
        .map(|entry| (&*entry.key, Setting::parse(&entry.value)));
    settings.extend(
        general
            .into_iter()
            .chain(written)
            .map(|(key, value)| (key.to_owned(), value)),
    );
    Ok(settings)
}

/// What `[gguf.tensors]` says of a module, with a `*` standing for the same text on both sides.
fn renamed(names: &Section, module: &str) -> Option<String> {
    names
        .entries
        .iter()
        .find_map(|entry| match entry.key.split_once('*') {
            Some((start, end)) => Some(
                entry
                    .value
                    .replace('*', module.strip_prefix(start)?.strip_suffix(end)?),
            ),
            None => (entry.key == module).then(|| entry.value.clone()),
        })
}

fn tensors(
    Tuned { family, model, .. }: Tuned,
    foreign: &Foreign,
    wanted: Encoding,
) -> Result<Vec<(Tensor, Origin)>> {
    let (names, mut tensors) = (family.section("gguf.tensors"), Vec::new());
    let vocabulary = model.language_model()?.1.vocabulary;
    for (index, weight) in foreign
        .store
        .weights
        .iter()
        .enumerate()
        .filter(|(_, it)| it.spec.role != Role::Adapter)
    {
        let (own_name, spec) = (foreign.name(weight)?.to_lowercase(), &weight.spec);
        let (module, member) = own_name.rsplit_once('.').unwrap_or_default();
        let entry = names.and_then(|names| renamed(names, module));
        let entry = entry.with_context(|| format!("llama.cpp has no place for `{own_name}`: the family's [gguf.tensors] does not name it"))?;
        let (name, head) = entry
            .split_once(',')
            .map_or((&*entry, None), |(name, head)| {
                (name, Some(head.trim().parse()))
            });
        let shape = match spec.role {
            Role::Kernel => spec.shape.iter().rev().copied().collect(),
            _ => spec.shape.clone(),
        };
        let encoding = match spec.role {
            // Every token's score depends on these, and llama.cpp's own quantizer spares them too.
            Role::Kernel | Role::Table if wanted == Encoding::Q4_0 && shape[0] == vocabulary => {
                Encoding::Q8_0.for_rows_of(shape[1])
            }
            Role::Kernel | Role::Table => wanted.for_rows_of(shape[1]),
            _ => Encoding::F32,
        };
        tensors.push((
            Tensor {
                name: format!("{name}.{member}"),
                shape,
                encoding,
            },
            Origin::Weight(index, head.transpose()?),
        ));
    }
    for entry in family
        .section("gguf.constants")
        .iter()
        .flat_map(|it| &it.entries)
    {
        let values = entry
            .value
            .split(',')
            .map(|it| it.trim().parse())
            .collect::<Result<Vec<f32>, _>>()?;
        tensors.push((
            Tensor {
                name: entry.key.clone(),
                shape: vec![values.len()],
                encoding: Encoding::F32,
            },
            Origin::Constant(values),
        ));
    }
    Ok(tensors)
}
