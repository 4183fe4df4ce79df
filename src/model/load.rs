//! From a file to a checked model, reporting all of its mistakes at once.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::net::Net;
use super::settings::MODEL;
use super::{Base, LayerSummary, Model, Settings, backbone, passes, survey};
use crate::config::{Entry, Override, Properties, Remembered, Section, Table, read_sections};
use crate::diagnostic::{Diagnostic, Diagnostics, Input, Span};
use crate::formats::Backbones;
use crate::layers::{COMMON, Optimizer};

const DATA_SECTIONS: [(&str, &str); 3] = [
    ("train_set", "traindata"),
    ("valid_set", "validdata"),
    ("test_set", "testdata"),
];

/// The sections that are not layers.
pub const SPECIAL_SECTIONS: [&str; 7] = [
    "model",
    "optimizer",
    "learningratescheduler",
    "dataset",
    "train_set",
    "valid_set",
    "test_set",
];

/// The parts of a model file that later modules define.
pub struct Extensions {
    /// More keys for `[Model]`.
    pub model_keys: Table,
    pub data_section: fn(&Section, &mut Diagnostics) -> Option<Properties>,
}

/// A file's sections, each checked on its own.
struct Parsed {
    settings: Settings,
    optimizer: Option<Optimizer>,
    data: Vec<Properties>,
    preparation: Option<Properties>,
    base: Option<Base>,
    net: Net,
    included: Vec<PathBuf>,
    overrides: Vec<Remembered>,
    errors: Diagnostics,
}

impl Model {
    pub fn load(
        input: Input,
        overrides: &[Override],
        extensions: &Extensions,
        backbones: Arc<Backbones>,
    ) -> Result<Self> {
        let Parsed {
            mut settings,
            optimizer,
            data,
            preparation,
            base,
            mut net,
            included,
            overrides,
            mut errors,
        } = parse(input, overrides, extensions)?;
        let mut written = Net::default();
        for pass in passes::PASSES {
            (pass.run)(&mut net, &settings, &mut errors);
            if pass.name == passes::LAST_BEFORE_ADDING {
                written = net.clone();
            }
        }
        let layer_scales = net
            .nodes
            .iter()
            .filter_map(|node| node.keys().get(COMMON.loss_scale));
        if !settings.keys.is_set(MODEL.loss_scale) {
            settings.loss_scale = layer_scales.reduce(f32::max).unwrap_or(settings.loss_scale);
        }
        let mut model = Self {
            path: input.path.to_owned(),
            backbones,
            included,
            overrides,
            settings,
            optimizer,
            data,
            preparation,
            base: base.map(Arc::new),
            tokens: None,
            weights: Vec::new(),
            inputs: Vec::new(),
            labels: Vec::new(),
            outputs: Vec::new(),
            layers: Vec::new(),
            net,
            written,
        };
        survey::complete(&mut model, &mut errors)?;
        model.settings.check_weight_type(&model.weights)?;
        model.settings.choose_streamed(&mut model.weights);
        model.tokens = model.find_tokens()?;
        Ok(model)
    }

    /// The layers as they stand after a pass, without shapes or counts.
    pub fn layers_after(
        last_pass: &str,
        input: Input,
        overrides: &[Override],
        extensions: &Extensions,
    ) -> Result<Vec<LayerSummary>> {
        let Parsed {
            settings,
            mut net,
            mut errors,
            ..
        } = parse(input, overrides, extensions)?;
        let count = passes::pass_names()
            .take_while(|&name| name != last_pass)
            .count();
        for pass in passes::PASSES.iter().take(count) {
            (pass.run)(&mut net, &settings, &mut errors);
        }
        errors.finish()?;
        Ok(net.nodes.iter().map(LayerSummary::outline).collect())
    }
}

fn take(sections: &mut Vec<Section>, name: &str) -> Option<Section> {
    let index = sections.iter().position(|section| section.name == name)?;
    Some(sections.remove(index))
}

fn parse(
    input @ Input { path, .. }: Input,
    overrides: &[Override],
    extensions: &Extensions,
) -> Result<Parsed> {
    let mut errors = Diagnostics::default();
    let mut sections = read_sections(input, &mut errors)?;
    let Some(top) = sections.first().map(|section| section.span.clone()) else {
        errors.finish()?;
        anyhow::bail!(
            "{} is empty: a model file needs a [Model] section and layers",
            path.display()
        );
    };
    let remembered = overrides.iter().map(|it| it.remember(&sections)).collect();
    for change in overrides {
        change.apply(&mut sections);
    }
    let mut model = take(&mut sections, "model").unwrap_or_else(|| {
        let error = Diagnostic::new(&top, "this file has no [Model] section");
        errors.push(error.help("add one, or use the file as another model's `backbone`"));
        Section::new("model", top.clone())
    });

    let optimizer = take(&mut sections, "optimizer");
    let optimizer = errors
        .check(with_legacy_optimizer(&mut model, optimizer))
        .flatten();
    let scheduler = take(&mut sections, "learningratescheduler");
    let optimizer = Optimizer::parse(optimizer.as_ref(), scheduler.as_ref(), &mut errors);
    let mut data = data_sections(&mut sections, &mut errors);
    let settings = settings(model, extensions, &mut errors);
    let folder = Base::find(&settings.keys)?;

    let (net, included, family) =
        backbone::read_layers(path, &sections, folder.as_ref(), &mut errors);
    if let Some((family, first)) = family.as_ref().zip(data.first_mut()) {
        family.prepare(first);
    }
    let mut parse_data = |section: &Section| (extensions.data_section)(section, &mut errors);
    let data = data.iter().filter_map(&mut parse_data).collect();
    let preparation = family
        .as_ref()
        .and_then(|it| it.section("train_set"))
        .and_then(|section| {
            let mut section = section.clone();
            section.set_implied("type", "dir", &top);
            section.set_implied("path", ".", &top);
            parse_data(&section)
        });
    let base = folder.map(|folder| Base::new(folder, family, &settings.keys));
    if net.nodes.is_empty() {
        errors.push(Diagnostic::new(
            &settings.keys.span,
            "this model has no layers",
        ));
    }
    ensure!(!net.nodes.is_empty(), errors);
    Ok(Parsed {
        settings,
        optimizer,
        data,
        preparation,
        base,
        net,
        included,
        overrides: remembered,
        errors,
    })
}

/// After a mistake, goes on with the keys that are right.
fn settings(mut section: Section, extensions: &Extensions, errors: &mut Diagnostics) -> Settings {
    for entry in &mut section.entries {
        if let Some(rest @ ("" | "_path" | "_lookahead")) = entry.key.strip_prefix("memory_swap") {
            entry.key = format!("fsu{rest}");
        }
    }
    let tables = [MODEL.table, extensions.model_keys];
    let keys = Properties::parse(&section, &tables, errors);
    let keys = keys.unwrap_or_else(|| Properties::parse_what_is_right(&section, &tables));
    Settings::new(keys, errors)
}

/// Moves the optimizer's keys out of `[Model]`, where older files have them.
fn with_legacy_optimizer(
    model: &mut Section,
    section: Option<Section>,
) -> Result<Option<Section>, Diagnostic> {
    let kind = model.remove("optimizer");
    let keys = [
        "learning_rate",
        "decay_rate",
        "decay_steps",
        "beta1",
        "beta2",
        "epsilon",
    ];
    let entries: Vec<_> = keys.iter().filter_map(|key| model.remove(key)).collect();
    match (kind, section) {
        (Some(kind), Some(section)) => Err(Diagnostic::new(
            &kind.key_span,
            "the optimizer is named twice",
        )
        .related(&section.span, "also here")),
        (Some(kind), None) => {
            let mut section = Section {
                entries,
                ..Section::new("optimizer", kind.key_span.clone())
            };
            section.set(Entry {
                key: "type".to_owned(),
                ..kind
            });
            Ok(Some(section))
        }
        (None, section) => {
            // One of NNTrainer's own examples has such a key, so it cannot be an error.
            for Entry { key, key_span, .. } in entries {
                tracing::warn!("{key_span}: `{key}` has no effect here; move it to [Optimizer]");
            }
            Ok(section)
        }
    }
}

/// The three data sections. The older `[DataSet]` supplies any key that they lack.
fn data_sections(sections: &mut Vec<Section>, errors: &mut Diagnostics) -> Vec<Section> {
    let legacy = take(sections, "dataset");
    let mut found = Vec::new();
    for (name, legacy_key) in DATA_SECTIONS {
        let newer = take(sections, name);
        let older = legacy
            .as_ref()
            .and_then(|legacy| translate(legacy, legacy_key, name));
        found.extend(match (older, newer) {
            (Some(mut older), Some(newer)) if newer.get("type").is_none() => {
                newer.entries.into_iter().for_each(|entry| older.set(entry));
                Some(older)
            }
            (older, newer) => newer.or(older),
        });
    }
    // A set that names no type is of the first one's.
    if let [first, others @ ..] = &mut found[..] {
        for other in others.iter_mut().filter(|it| it.get("type").is_none()) {
            other.entries.extend(first.get("type").cloned());
        }
    }
    if let Some(legacy) = legacy {
        check_legacy_data(&legacy, errors);
    }
    found
}

fn translate(legacy: &Section, path_key: &str, name: &str) -> Option<Section> {
    let renamed = |old: &str, new: &str| {
        Some(Entry {
            key: new.to_owned(),
            ..legacy.get(old)?.clone()
        })
    };
    let mut section = Section::new(name, legacy.span.clone());
    section.set_implied("type", "file", &legacy.span);
    section.set(renamed(path_key, "path")?);
    section.entries.extend(
        renamed("buffer_size", "buffer_size").or_else(|| renamed("buffersize", "buffer_size")),
    );
    section
        .entries
        .extend(legacy.get("ignore_trailing_bytes").cloned());
    section.entries.extend(
        legacy
            .get("shuffle")
            .filter(|_| name == "train_set")
            .cloned(),
    );
    Some(section)
}

fn check_legacy_data(legacy: &Section, errors: &mut Diagnostics) {
    const KEYS: [&str; 8] = [
        "TrainData",
        "ValidData",
        "TestData",
        "LabelData",
        "BufferSize",
        "buffer_size",
        "ignore_trailing_bytes",
        "shuffle",
    ];
    let refuse = |span: &Span, message: String| {
        Diagnostic::new(span, message).help(format!("it takes {}", KEYS.join(", ")))
    };
    for entry in &legacy.entries {
        if !KEYS.iter().any(|key| key.eq_ignore_ascii_case(&entry.key)) {
            errors.push(
                refuse(
                    &entry.key_span,
                    format!("[DataSet] takes no key `{}`", entry.key),
                )
                .suggest(&entry.key, KEYS),
            );
        }
    }
    if legacy.get("traindata").is_none() {
        errors.push(refuse(
            &legacy.span,
            "[DataSet] needs the key `TrainData`".to_owned(),
        ));
    }
}
