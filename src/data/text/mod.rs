//! `type = text`: labelled texts, chats and documents, through a pretrained model's tokenizer.

mod encode;
mod examples;
mod records;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use self::encode::{Class, Coder, Encoder, fold_class};
use self::examples::{Columns, Example, usual_names};
use self::records::{Form, Place, files_in, for_each_line, for_each_record};
use super::csv::{Hints, encoding_named};
use super::fitted::Fitted;
use super::keys::{CSV, FILE, TEXT};
use super::ports::{Ports, describe, write_class};
use super::source::Source;
use super::storage::Storage;
use super::{listed, quoted};
use crate::config::Properties;
use crate::formats::huggingface::Tokenizer;
use crate::model::{Model, Tokens};

/// The bit of a spooled id that says that the loss asks for it.
const COUNTS: u32 = 1 << 31;
/// A document is tokenized in pieces of about so many bytes.
const PIECE: usize = 16 << 10;
/// Columns are guessed from so many records.
const FIRST_RECORDS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TextKind {
    Classes,
    Chats,
    Documents,
}

/// How the training set's text was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TextForm {
    pub kind: TextKind,
    columns: Columns,
    /// Its digest.
    tokenizer: String,
    pad_id: usize,
    /// Of files to predict from.
    pub encoding: Option<String>,
}

impl TextForm {
    pub fn check(&self, tokenizer: &Tokenizer) -> Result<()> {
        ensure!(
            self.tokenizer == tokenizer.digest,
            "the pretrained model's tokenizer or chat template is not the one that these weights were trained with\n\
             help: restore it, or train again"
        );
        Ok(())
    }

    pub fn describe(&self, length: usize) -> String {
        format!(
            "The ids that the pretrained model's tokenizer gives a text, with its marks such as [CLS], cut to {length} and filled up with {}.",
            self.pad_id
        )
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Record {
    /// Its place among the ids.
    first: u64,
    identity: u64,
    number: u64,
    is_line: u32,
    tokens: u32,
    class: u32,
    file: u32,
}

pub struct Texts {
    model: Tokens,
    ids: Storage,
    records: Storage,
    len: usize,
    files: Vec<PathBuf>,
    /// Texts that came from no file, and are their own names.
    given: Vec<String>,
    found: Vec<Class>,
    /// For each of those, the model's class.
    classes: Vec<usize>,
    form: TextForm,
}

fn coder_for(ports: &Ports, fitted: &Fitted) -> Result<(Coder, Tokens)> {
    let base = ports.base.as_ref().context(
        "text needs a tokenizer; name a model that has one with `pretrained` in [Model]",
    )?;
    let model = ports.tokens.with_context(|| {
        format!(
            "text needs a model whose one input is a row of ids, and this takes {}",
            ports.describe_inputs()
        )
    })?;
    ensure!(
        model.length > 1,
        "an input of one token is too short for text"
    );
    let coder = Coder::open(&base.folder, model)?;
    fitted
        .text
        .iter()
        .try_for_each(|form| form.check(coder.tokenizer()))?;
    Ok((coder, model))
}

impl Texts {
    fn finish(
        encoder: Encoder,
        coder: &Coder,
        model: Tokens,
        columns: Columns,
        files: Vec<PathBuf>,
    ) -> Result<Self> {
        if let Some((count, first)) = &encoder.blank.0 {
            tracing::warn!(
                "samples skipped for an empty text, label or answer: {count}, the first at {first}"
            );
        }
        if let Some((count, first)) = &encoder.cut.0 {
            tracing::warn!(
                "{count} of {} samples were truncated to {} tokens, the first at {first}{}",
                encoder.count,
                model.length,
                if model.length < model.longest {
                    "; a larger `input_shape` keeps more"
                } else {
                    ""
                }
            );
        }
        Ok(Self {
            form: TextForm {
                kind: encoder.kind,
                columns,
                tokenizer: coder.tokenizer().digest.clone(),
                pad_id: model.pad_id,
                encoding: None,
            },
            model,
            ids: encoder.ids.finish()?,
            records: encoder.records.finish()?,
            len: encoder.count,
            files,
            given: Vec::new(),
            found: encoder.classes,
            classes: Vec::new(),
        })
    }

    fn read_files(
        path: &Path,
        keys: Option<&Properties>,
        ports: &Ports,
        fitted: &Fitted,
        is_labelled: bool,
    ) -> Result<Self> {
        let (coder, model) = coder_for(ports, fitted)?;
        let (mut hints, mut columns) = (
            Hints::default(),
            fitted
                .text
                .as_ref()
                .map(|it| it.columns.clone())
                .unwrap_or_default(),
        );

        if let Some(keys) = keys {
            let labels = keys.get(CSV.label);
            ensure!(
                labels.len() < 2,
                keys.error(CSV.label, "a text takes one label")
            );
            columns.text = keys.get(TEXT.text).map(str::to_owned).or(columns.text);
            columns.label = labels.first().map(|&it| it.to_owned()).or(columns.label);
            hints = Hints::of_keys(keys)?;
        }
        let usual = || encoding_named(fitted.text.as_ref()?.encoding.as_deref()?).ok();
        hints.encoding = hints.encoding.or_else(usual);
        hints.names.extend(
            columns
                .text
                .iter()
                .chain(&columns.label)
                .cloned()
                .chain(usual_names().map(str::to_owned)),
        );
        (hints.has_prose, hints.keeps_last_row) = (true, true);

        let (files, mut encoder) = (files_in(path)?, Encoder::new(&coder, model.length));
        for (file, path) in files.iter().enumerate() {
            match (Form::of(path, &hints)?, model.is_decoder) {
                (Form::Plain, true) => read_document(path, file, &hints, &mut encoder)?,
                (Form::Plain, false) if !is_labelled => {
                    for_each_line(path, &hints, |number, line| {
                        let text = Some(line.trim()).filter(|it| !it.is_empty());
                        text.map(|it| {
                            encoder.add(
                                Example::Labelled(it.to_owned(), None),
                                (file, path),
                                Place::line(number),
                            )
                        })
                        .transpose()
                        .map(|_| true)
                    })?
                }
                (form, _) => {
                    let (form, mut first) = (
                        if form == Form::Plain {
                            Form::Table
                        } else {
                            form
                        },
                        Vec::new(),
                    );
                    for_each_record(path, form, &hints, |_, fields| {
                        first.push(fields.clone());
                        Ok(first.len() < FIRST_RECORDS)
                    })?;
                    match model.is_decoder {
                        true => columns.guess_for_decoder(&first),
                        false => columns
                            .guess_for_encoder(&first, is_labelled)
                            .with_context(|| path.display().to_string())?,
                    }
                    for_each_record(path, form, &hints, |place, fields| {
                        let example = if model.is_decoder {
                            columns.for_decoder(fields)
                        } else {
                            columns.for_encoder(fields, is_labelled)
                        };
                        encoder.add(example?, (file, path), place).map(|()| true)
                    })?;
                }
            }
        }
        ensure!(encoder.count > 0, "{} holds no samples", path.display());
        Self::finish(encoder, &coder, model, columns, files)
    }

    /// A data section's.
    pub fn open(
        keys: &Properties,
        ports: &Ports,
        fitted: &mut Fitted,
        earlier: &Fitted,
    ) -> Result<Self> {
        let path: &Path = keys.get(FILE.path);
        let mut texts =
            Self::read_files(path, Some(keys), ports, fitted, !ports.labels.is_empty())?;
        fitted.text.get_or_insert_with(|| TextForm {
            encoding: keys.get(CSV.encoding).map(str::to_owned),
            ..texts.form.clone()
        });
        ensure!(
            ports.labels.len() <= 1,
            "a text has one label, and the model takes {}",
            ports.describe_labels()
        );
        let Some(port) = ports
            .label_ports()
            .next()
            .filter(|_| !texts.model.is_decoder)
        else {
            return Ok(texts);
        };
        let names = || ports.order_classes(port, texts.class_names(), earlier);
        let classes = fitted
            .output_mut(&port.name)
            .classes
            .get_or_insert_with(names);
        ensure!(
            classes.len() == port.size().max(2),
            "{} has {count} classes ({}), which does not fit the output {}; write `classes = {count}` in the family's section",
            path.display(),
            listed(classes),
            describe(port),
            count = classes.len()
        );
        let places: HashMap<_, _> = classes.iter().map(|it| fold_class(it)).zip(0..).collect();
        let place = |class: &Class| match places.get(&fold_class(class.name())) {
            Some(&place) => Ok(place),
            None => bail!(
                "{}: training did not have the class {}\nthe classes are {}",
                texts.name(class.first)?,
                quoted(class.name()),
                listed(classes)
            ),
        };
        texts.classes = texts.found.iter().map(place).collect::<Result<_>>()?;
        Ok(texts)
    }

    /// Numbers by value, and then words.
    fn class_names(&self) -> Vec<&str> {
        let mut names = Vec::from_iter(self.found.iter().map(Class::name));
        names.sort_by_key(|name| (name.parse().unwrap_or(i64::MAX), fold_class(name)));
        names
    }

    /// A table, JSON, or a text on each line.
    pub fn for_prediction(path: &Path, ports: &Ports, fitted: &Fitted) -> Result<Self> {
        refuse_decoder(ports)?;
        Self::read_files(path, None, ports, fitted, false)
    }

    pub fn of(given: &[String], ports: &Ports, fitted: &Fitted) -> Result<Self> {
        refuse_decoder(ports)?;
        let (coder, model) = coder_for(ports, fitted)?;
        let mut encoder = Encoder::new(&coder, model.length);
        for (text, number) in given.iter().zip(1..) {
            encoder.add(
                Example::Labelled(text.clone(), None),
                (0, Path::new("--text")),
                Place {
                    number,
                    is_line: false,
                },
            )?;
        }
        Ok(Self {
            given: given.to_vec(),
            ..Self::finish(encoder, &coder, model, Columns::default(), Vec::new())?
        })
    }
}

fn refuse_decoder(ports: &Ports) -> Result<()> {
    ensure!(
        !ports.tokens.is_some_and(|it| it.is_decoder),
        "this is a language model, which writes text; use `trainer generate --prompt`"
    );
    Ok(())
}

/// A piece ends before a line that starts with a letter, where no token reaches across.
fn read_document(path: &Path, file: usize, hints: &Hints, encoder: &mut Encoder) -> Result<()> {
    let (mut piece, mut first_line) = (String::new(), 1);
    for_each_line(path, hints, |number, line| {
        let ends_cleanly = piece
            .strip_suffix('\n')
            .is_some_and(|it| !it.ends_with(char::is_whitespace));
        if piece.len() > PIECE
            && (ends_cleanly && line.starts_with(char::is_alphabetic) || piece.len() > 64 * PIECE)
        {
            encoder.add_piece(
                &std::mem::take(&mut piece),
                false,
                file,
                Place::line(first_line),
            )?;
            first_line = number;
        }
        piece += line;
        Ok(true)
    })?;
    encoder.add_piece(&piece, true, file, Place::line(first_line))
}

impl Source for Texts {
    fn len(&self) -> usize {
        self.len
    }

    fn read(&self, index: usize, sample: &mut [f32], scratch: &mut Vec<f32>) -> Result<()> {
        let record: Record = self.records.get(index)?;
        scratch.resize(record.tokens as usize, 0.0);
        let ids: &mut [u32] = bytemuck::cast_slice_mut(scratch);
        self.ids.read(4 * record.first, ids)?;
        let (input, label) = sample.split_at_mut(self.model.length);
        input.fill(self.model.pad_id as f32);
        input
            .iter_mut()
            .zip(&*ids)
            .for_each(|(out, id)| *out = (id & !COUNTS) as f32);
        if self.model.is_decoder {
            label.fill(0.0);
            for (place, id) in ids[1..]
                .iter()
                .enumerate()
                .filter(|(_, id)| *id & COUNTS != 0)
            {
                (label[place], label[input.len() + place]) = ((id & !COUNTS) as f32, 1.0);
            }
        } else if let Some(&class) = self.classes.get(record.class as usize) {
            write_class(class, label);
        }
        Ok(())
    }

    fn name(&self, index: usize) -> Result<String> {
        let Record {
            number,
            is_line,
            file,
            ..
        } = self.records.get(index)?;
        let in_file = || {
            Place {
                number,
                is_line: is_line == 1,
            }
            .within(&self.files[file as usize])
        };
        Ok(self.given.get(index).cloned().unwrap_or_else(in_file))
    }

    fn tokens(&self, index: usize) -> Result<Option<usize>> {
        Ok(Some(self.records.get::<Record>(index)?.tokens as usize))
    }

    fn identity(&self, index: usize) -> Result<Option<u64>> {
        Ok(Some(self.records.get::<Record>(index)?.identity))
    }
}

/// What `init` needs to know of some text.
pub struct TextSurvey {
    pub kind: TextKind,
    /// The tokens of each sample, sorted.
    pub lengths: Vec<usize>,
    /// Each with its number of samples.
    pub classes: Vec<(String, u64)>,
    /// The keys `text` and `label`, where they apply.
    pub columns: [Option<String>; 2],
}

/// Reads the section's text as if the model's input took `most` tokens.
pub fn survey_texts(keys: &Properties, model: &Model, most: usize) -> Result<TextSurvey> {
    let tokens = model.tokens.map(|it| Tokens {
        length: most.min(it.longest),
        longest: most.min(it.longest),
        ..it
    });
    let texts = Texts::read_files(
        keys.get(FILE.path),
        Some(keys),
        &Ports {
            tokens,
            ..Ports::of(model)
        },
        &Fitted::default(),
        true,
    )?;
    let lengths = (0..texts.len).map(|index| Ok(texts.tokens(index)?.unwrap_or(0)));
    let mut lengths = lengths.collect::<Result<Vec<_>>>()?;
    lengths.sort();
    let counted = |class: &Class| {
        (
            class.name().to_owned(),
            class.spellings.iter().map(|it| it.1).sum(),
        )
    };
    let Columns { text, label } = texts.form.columns;
    Ok(TextSurvey {
        kind: texts.form.kind,
        lengths,
        classes: texts.found.iter().map(counted).collect(),
        columns: [text, label],
    })
}
