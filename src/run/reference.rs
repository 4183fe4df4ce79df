//! `layers`: the reference of the model language, from the tables that parse it.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::keys::RUN;
use super::wording::{Format, Table};
use crate::config::{self, Property, Unset};
use crate::diagnostic::did_you_mean;
use crate::layers::{COMMON, LayerType, OPTIMIZERS, SCHEDULES, TYPES, WEIGHTS, find_type};
use crate::model::{BACKBONE, FACTS, FAMILY, MODEL, OF_BLOCKS, UNROLL};

/// A layer type, or anything else that has keys.
struct Topic {
    name: &'static str,
    group: &'static str,
    help: &'static str,
    tables: Vec<config::Table>,
    layer: Option<&'static LayerType>,
}

impl Topic {
    /// Where two tables declare a key, the first counts.
    fn keys(&self) -> Vec<&'static Property> {
        let mut keys: Vec<&Property> = Vec::new();
        for key in self.tables.iter().flat_map(|table| table.iter()) {
            if keys.iter().all(|other| other.name != key.name) {
                keys.push(key);
            }
        }
        keys
    }

    fn summary(&self) -> String {
        match self.layer.filter(|kind| kind.inputs != (1..=1)) {
            Some(kind) => format!("{} Takes {}.", self.help, kind.describe_inputs()),
            None => self.help.to_owned(),
        }
    }
}

fn topics() -> Vec<Topic> {
    let section = |name, help, tables: &[config::Table]| Topic {
        name,
        group: "Sections",
        help,
        tables: tables.to_vec(),
        layer: None,
    };
    let mut topics = vec![
        section("model", "The keys of [Model].", &[MODEL.table, RUN.table]),
        section("layer", "The keys of every layer.", &[COMMON.table]),
        section(
            "weight_keys",
            "The keys of the layers that have matrices or filters.",
            &[WEIGHTS.table],
        ),
        section(
            "backbone",
            "A section that stands for the layers of another INI file.",
            &[BACKBONE.table],
        ),
        section(
            "family",
            "A section that stands for the layers of a pretrained model.",
            &[FAMILY.table, OF_BLOCKS],
        ),
        section(
            "family_file",
            "The keys of [family] in a family file.",
            &[FACTS.table],
        ),
        section(
            "unroll",
            "The further keys of a backbone that is repeated as a recurrent cell.",
            &[UNROLL.table],
        ),
    ];
    for (group, variants) in [
        ("[Optimizer]", OPTIMIZERS),
        ("[LearningRateScheduler]", SCHEDULES),
    ] {
        topics.extend(variants.iter().map(|variant| Topic {
            group,
            ..section(variant.name, variant.help, variant.keys)
        }));
    }
    for &(group, types) in TYPES {
        topics.extend(types.iter().map(|kind| Topic {
            group,
            layer: Some(kind),
            ..section(kind.name, kind.help, &kind.tables())
        }));
    }
    topics
}

/// The keys of one layer type or section or, with no `name`, a list of them all.
pub fn reference(name: Option<&str>, format: Format) -> Result<String> {
    let topics = topics();
    let Some(name) = name else {
        return Ok(match format {
            Format::Markdown => markdown(&topics),
            Format::Json => {
                Vec::from_iter(topics.iter().map(|topic| as_json(topic).to_string())).join("\n")
            }
            _ => overview(&topics),
        });
    };
    let name = find_type(name).map_or(name.to_lowercase(), |kind| kind.name.to_owned());
    let Some(topic) = topics.iter().find(|topic| topic.name == name) else {
        match did_you_mean(&name, topics.iter().map(|topic| topic.name)) {
            Some(meant) => bail!("there is no layer type `{name}`; did you mean `{meant}`?"),
            None => bail!("there is no layer type `{name}`; `trainer layers` lists them"),
        }
    };
    Ok(if format == Format::Json {
        as_json(topic).to_string()
    } else {
        details(topic)
    })
}

fn default_of(key: &Property) -> &'static str {
    match key.unset {
        Unset::Required => "required",
        Unset::Optional => "",
        Unset::Default(value) => value,
    }
}

fn overview(topics: &[Topic]) -> String {
    let groups = topics.chunk_by(|a, b| a.group == b.group).map(|group| {
        let lines = group
            .iter()
            .map(|topic| format!("\n  {:22}{}", topic.name, topic.help));
        format!("{}{}", group[0].group, String::from_iter(lines))
    });
    Vec::from_iter(groups).join("\n\n")
}

fn details(topic: &Topic) -> String {
    let mut table = Table::new(&["Key", "Default", "Meaning"], 3);
    for key in topic.keys() {
        table.row([key.name, default_of(key), key.help].map(str::to_owned));
        if key.kind != config::Kind::Text {
            table.row([String::new(), String::new(), format!("({})", key.kind)]);
        }
    }
    format!("{}: {}\n\n{table}", topic.name, topic.summary())
}

fn as_json(topic: &Topic) -> Value {
    let key = |key: &Property| {
        let default = if let Unset::Default(value) = key.unset {
            Some(value)
        } else {
            None
        };
        let required = key.unset == Unset::Required;
        json!({"name": key.name, "value": key.kind.to_string(), "required": required, "default": default, "help": key.help})
    };
    let keys: Vec<_> = topic.keys().into_iter().map(key).collect();
    json!({"type": topic.name, "group": topic.group, "help": topic.summary(), "keys": keys})
}

const INTRODUCTION: &str = "\
# Layer reference

Every section, layer type and key of a model file, but for the data sections, which are in [data.md](data.md).
[ini.md](ini.md) explains the file itself. Shapes are `C:H:W`, with axes numbered 1 to 3. A layer has one input unless
stated. NNTrainer lacks the keys marked †.

`trainer layers --markdown` writes this page, and `trainer layers TYPE` shows one entry.";

fn markdown(topics: &[Topic]) -> String {
    let same = |a: config::Table, b: config::Table| {
        a.iter()
            .map(|key| key.name)
            .eq(b.iter().map(|key| key.name))
    };
    let mut parts = vec![INTRODUCTION.to_owned()];
    for group in topics.chunk_by(|a, b| a.group == b.group) {
        parts.push(format!("## {}", group[0].group));
        for topic in group {
            let mut text = topic.summary();
            let mut tables = topic
                .layer
                .map_or(topic.tables.clone(), |kind| kind.keys.to_vec());
            if topic.layer.is_some() && tables.iter().any(|table| same(table, WEIGHTS.table)) {
                tables.retain(|table| !same(table, WEIGHTS.table));
                text += " It takes the [weight keys](#weight_keys).";
            }
            parts.push(format!("### {}\n\n{text}", topic.name));
            let rows = String::from_iter(
                Topic { tables, ..*topic }
                    .keys()
                    .into_iter()
                    .map(markdown_row),
            );
            if !rows.is_empty() {
                parts.push(format!(
                    "| Key | Default | Value | Meaning |\n| --- | --- | --- | --- |{rows}"
                ));
            }
        }
    }
    parts.join("\n\n")
}

fn markdown_row(key: &Property) -> String {
    let mark = if key.added { " †" } else { "" };
    format!(
        "\n| `{}`{mark} | {} | {} | {} |",
        key.name,
        default_of(key),
        key.kind,
        key.help
    )
}
