//! Finds a model's folder, and reads its small files.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::weights::{shard_paths, tensor_shapes};

pub const CONFIG: &str = "config.json";
/// The largest tokenizers take a third of this.
const MOST_BYTES: u64 = 100 << 20;

#[derive(Clone, Debug)]
pub struct Folder {
    /// As the user gave it.
    pub name: String,
    pub path: PathBuf,
    pub config: Value,
    pub shards: Vec<PathBuf>,
    pub tensors: BTreeMap<String, Vec<usize>>,
}

/// Where Hugging Face's own programs keep what they download.
fn cache() -> Option<PathBuf> {
    let variable = |name| {
        env::var_os(name)
            .filter(|it| !it.is_empty())
            .map(PathBuf::from)
    };
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = || variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    variable("HF_HUB_CACHE")
        .or_else(|| variable("HUGGINGFACE_HUB_CACHE"))
        .or_else(|| Some(home()?.join("hub")))
}

fn cached(name: &str) -> Option<PathBuf> {
    let model = cache()?.join(format!("models--{}", name.replace('/', "--")));
    let revision = fs::read_to_string(model.join("refs/main")).ok()?;
    Some(model.join("snapshots").join(revision.trim())).filter(|it| it.is_dir())
}

/// A cached model that the name may mean: without its maker, in other letters, or as a web address.
fn cached_alike(name: &str) -> Option<String> {
    let last = |name: &str| {
        name.trim_end_matches('/')
            .replace("--", "/")
            .rsplit('/')
            .next()
            .map(str::to_lowercase)
    };
    let names = fs::read_dir(cache()?).ok()?.flatten().filter_map(|it| {
        Some(
            it.file_name()
                .to_str()?
                .strip_prefix("models--")?
                .replace("--", "/"),
        )
    });
    names
        .filter(|other| last(other) == last(name) && cached(other).is_some())
        .min()
}

impl Folder {
    /// `name` is a folder, which starts from `beside`, or else a model in the user's cache.
    pub fn find(name: &str, beside: &Path) -> Result<Self> {
        ensure!(
            cfg!(feature = "pretrained"),
            "this build reads no Hugging Face folder; it needs the feature `pretrained`"
        );
        let local = beside.join(name);
        let Some(path) = local
            .is_dir()
            .then(|| local.clone())
            .or_else(|| cached(name))
        else {
            ensure!(
                !local.exists(),
                "{name} is a file; give the folder that has the model's {CONFIG} and its weights"
            );
            if let Some(other) = cached_alike(name) {
                bail!(
                    "{name} is no folder, and is not in the Hugging Face cache\nhelp: did you mean {other}, which is? If not, use `hf download {name}`"
                );
            }
            let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_./".contains(letter);
            let is_model_name =
                name.starts_with(char::is_alphanumeric) && name.chars().all(is_plain);
            ensure!(
                is_model_name && name.matches('/').count() < 2,
                "there is no folder {}",
                local.display()
            );
            bail!(
                "{name} is no folder, and is not in the Hugging Face cache\n\
                 help: download it with `hf download {name}`, or put its .json and .safetensors files from \
                 https://huggingface.co/{name} into a folder"
            );
        };
        let mut folder = Self {
            name: name.to_owned(),
            path,
            config: Value::Null,
            shards: Vec::new(),
            tensors: BTreeMap::new(),
        };
        folder.config = folder.json(CONFIG)?;
        let shown = folder.path.display();
        ensure!(
            folder.config.is_object() || !folder.path.join(super::peft::CONFIG).exists(),
            "{shown} is a PEFT adapter; start from its base model, and pass the adapter as --adapter"
        );
        ensure!(
            folder.config.is_object(),
            "{shown} has no {CONFIG}, so it is no Hugging Face model"
        );
        for (key, cause) in [
            ("auto_map", "asks for remote code, which is never run"),
            (
                "quantization_config",
                "means quantized tensors; start from the float model",
            ),
        ] {
            ensure!(
                folder.config[key].is_null(),
                "`{key}` in {} {cause}",
                folder.path.join(CONFIG).display()
            );
        }
        folder.shards = shard_paths(&folder.path)?;
        folder.tensors = tensor_shapes(&folder.shards)?;
        Ok(folder)
    }

    /// `None` if there is no such file.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let is_within = Path::new(name)
            .components()
            .all(|it| matches!(it, Component::Normal(_)));
        ensure!(is_within, "{name} is outside the model's folder");
        read_text(&self.path.join(name))
    }

    /// Null if there is no such file.
    pub fn json(&self, name: &str) -> Result<Value> {
        parse_json(self.text(name)?, &self.path.join(name))
    }

    /// timm names no type.
    pub fn model_type(&self) -> Option<&str> {
        self.config["model_type"]
            .as_str()
            .or(self.config.get("pretrained_cfg").map(|_| "timm"))
    }

    /// The classes of its own head, in order.
    pub fn labels(&self) -> Vec<String> {
        let named = |class: usize| {
            self.config["id2label"][class.to_string()]
                .as_str()
                .or(self.config["label_names"][class].as_str())
        };
        (0..).map_while(named).map(str::to_owned).collect()
    }
}

pub(super) fn read_text(path: &Path) -> Result<Option<String>> {
    let Ok(found) = path.metadata() else {
        return Ok(None);
    };
    ensure!(
        found.is_file() && found.len() <= MOST_BYTES,
        "{} is no file of at most {} MB",
        path.display(),
        MOST_BYTES >> 20
    );
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        !text.starts_with("version https://git-lfs"),
        "{} is a Git LFS pointer; fetch the real file with `git lfs pull`",
        path.display()
    );
    Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
}

pub(super) fn parse_json(text: Option<String>, path: &Path) -> Result<Value> {
    serde_json::from_str(text.as_deref().unwrap_or("null"))
        .with_context(|| format!("{} is damaged", path.display()))
}
