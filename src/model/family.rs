//! A section that stands for a pretrained model's layers, and what its family file says beside them.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Map, Value as Json, json};

use super::Model;
use super::settings::MODEL;
use crate::config::{Properties, Section, Word, keys, sections_of_lines};
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::formats::huggingface::{Folder, fill_family};
use crate::layers::COMMON;
use crate::weights::{LoadOptions, Pretrained};

keys! { pub FAMILY:
    /// The layers of the model that `pretrained` in [Model] names: a built-in family, or an .ini file.
    family: Word = Text, required;
    /// The outputs of a classifier's head. Left out, the model's own head, if it has one; 0 is none.
    classes: Option<usize> = Count;
    /// How an encoder makes one vector of its tokens or patches. Left out, as the model does.
    pooling: Option<Word> = Choice(&["first", "mean", "max", "none"]);
}

keys! { pub FACTS:
    /// A first part of the tensors' names, which a file may have or lack.
    root: Option<Word> = Text;
    /// The tensors that some layer must take, or else config.json is not of these weights.
    needed: Vec<Word> = List(&Text);
    /// The most tokens that the model takes.
    longest: Option<usize> = Positive;
    /// The layers that init gives LoRA pairs. Left out, it trains the head alone.
    lora: Vec<Word> = List(&Text);
    /// The rate that init starts with.
    learning_rate: f64 = AboveZero, default("0.001");
    /// The class of transformers that takes these layers' tensors.
    architecture: Option<Word> = Text;
    /// PEFT's task_type for that class.
    task: Option<Word> = Text;
    /// The base's tensors that no layer takes, but that class does.
    keep: Vec<Word> = List(&Text);
    /// What export says about these layers in other programs.
    caveat: Option<Word> = Text;
}

pub struct Family {
    /// Of the section that stands for it.
    pub keys: Properties,
    pub facts: Properties,
    /// The user's own file.
    pub file: Option<PathBuf>,
    /// `[train_set]`, which says how pictures are prepared, and those of GGUF.
    others: Vec<Section>,
}

/// The pretrained model that a model file names.
pub struct Base {
    pub folder: Folder,
    pub weights: Pretrained,
    pub family: Option<Family>,
}

impl Family {
    /// The field of an exported config.json that keeps `pooling`.
    pub const POOLING: &str = "trainer_pooling";

    /// Also gives the sections of its layers. `keys` are those of the section that asks for it.
    pub(super) fn fill(
        keys: &Properties,
        folder: Option<&Folder>,
        errors: &mut Diagnostics,
    ) -> Option<(Self, Vec<Section>)> {
        let refuse = |message: String| keys.error(FAMILY.family, message);
        let folder = errors.check(folder.ok_or_else(|| {
            refuse("a family needs `pretrained` in [Model], to be filled from".to_owned())
        }))?;
        let given = [
            ("classes", json!(keys.get(FAMILY.classes))),
            (
                "pooling",
                json!(
                    keys.get(FAMILY.pooling)
                        .or(folder.config[Self::POOLING].as_str())
                ),
            ),
            ("input_shape", json!(keys.get(COMMON.input_shape).first())),
        ];
        let given: Map<String, Json> = given
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value))
            .collect();
        let (name, beside) = (
            keys.get(FAMILY.family),
            keys.span_of(FAMILY.family).folder(),
        );
        let lines = fill_family(name, beside, folder, given)
            .map_err(|error| refuse(format!("cannot build {}: {error:#}", folder.name)));
        let sections = sections_of_lines(errors.check(lines)?, errors);
        let is_other = |it: &Section| {
            ["family", "train_set", "gguf"].contains(&it.name.split('.').next().unwrap_or_default())
        };
        let (others, layers): (Vec<_>, Vec<_>) = sections.into_iter().partition(is_other);
        errors.check(
            layers
                .first()
                .ok_or_else(|| refuse(format!("{name} has no layers"))),
        )?;
        let written = others.iter().find(|it| it.name == "family").cloned();
        let facts = Properties::parse(
            &written.unwrap_or_else(|| Section::new("family", keys.span.clone())),
            &[FACTS.table],
            errors,
        )?;
        let file = name
            .to_lowercase()
            .ends_with(".ini")
            .then(|| beside.join(name));
        Some((
            Self {
                keys: keys.clone(),
                facts,
                file,
                others,
            },
            layers,
        ))
    }

    pub fn section(&self, name: &str) -> Option<&Section> {
        self.others.iter().find(|it| it.name == name)
    }

    /// Gives a folder of pictures each key of their preparation that it does not set itself.
    pub(super) fn prepare(&self, set: &mut Section) {
        let is = |key, value: &str| {
            set.get(key)
                .is_some_and(|it| it.value.eq_ignore_ascii_case(value))
        };
        let (scales_itself, stretches) = (is("standardize", "true"), is("resize", "stretch"));
        let Some(own) = self.section("train_set").filter(|_| is("type", "dir")) else {
            return;
        };
        for entry in &own.entries {
            let is_moot = scales_itself && ["scale", "mean", "std"].contains(&&*entry.key)
                || stretches && entry.key.starts_with("crop_");
            if set.get(&entry.key).is_none() && !is_moot {
                set.set(entry.clone());
            }
        }
    }
}

impl Base {
    pub(super) fn find(keys: &Properties) -> Result<Option<Folder>, Diagnostic> {
        let find = |name| Folder::find(name, keys.span_of(MODEL.pretrained).folder());
        keys.get(MODEL.pretrained)
            .map(find)
            .transpose()
            .map_err(|error| {
                let message = format!("{error:#}");
                let mut parts = message.split("\nhelp: ");
                let cause = keys.error(MODEL.pretrained, parts.next().unwrap_or_default());
                parts.fold(cause, Diagnostic::help)
            })
    }

    pub(super) fn new(folder: Folder, family: Option<Family>, keys: &Properties) -> Self {
        let root = keys
            .get(MODEL.pretrained_root)
            .or(family.as_ref().and_then(|it| it.facts.get(FACTS.root)));
        let needed = family
            .iter()
            .flat_map(|it| it.facts.get(FACTS.needed))
            .map(str::to_owned)
            .collect();
        let weights = Pretrained {
            needed,
            folder: folder.path.clone(),
            root: root.map_or(String::new(), |it| format!("{it}.")),
        };
        Self {
            folder,
            weights,
            family,
        }
    }
}

impl Model {
    pub fn family(&self) -> Option<&Family> {
        self.base.as_ref()?.family.as_ref()
    }

    /// What every load of its weights needs.
    pub fn load_options(&self) -> LoadOptions<'_> {
        LoadOptions {
            pretrained: self.base.as_ref().map(|it| &it.weights),
            ..LoadOptions::default()
        }
    }
}
