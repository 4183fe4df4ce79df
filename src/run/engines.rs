//! Which engine a command runs on, and `devices`.

use anyhow::{Result, ensure};
use tracing::info;

use super::job::{Engine, Options};
use crate::engine::{Compiler, Cpu};
use crate::learner::Learner;
use crate::model::Model;
use crate::ranks::Ranks;

pub use on_gpu::devices;

enum Choice<'a> {
    Cpu,
    Gpu { for_layer: Option<&'a str> },
}

impl Options {
    /// The options come before the model file.
    fn choice<'a>(&self, model: Option<&'a Model>) -> Result<Choice<'a>> {
        ensure!(
            self.device.is_none() || self.engine != Some(Engine::Cpu),
            "a device was chosen, but the engine is the CPU\nhelp: leave out one of --device and --engine cpu"
        );
        let is_asked_for = self.engine.is_some()
            || self.device.is_some()
            || model.is_some_and(|it| it.settings.on_gpu);
        Ok(match model.and_then(Model::layer_on_gpu) {
            _ if self.engine == Some(Engine::Cpu) => Choice::Cpu,
            _ if is_asked_for => Choice::Gpu { for_layer: None },
            None => Choice::Cpu,
            for_layer => Choice::Gpu { for_layer },
        })
    }

    /// Without a model, only the options choose the engine.
    pub(crate) fn learner(&self, model: Option<&Model>) -> Result<Learner> {
        self.learner_among(model, Ranks::default())
    }

    pub(crate) fn learner_among(&self, model: Option<&Model>, ranks: Ranks) -> Result<Learner> {
        let threads = self.for_engine()?.threads;
        let mut learner = Learner::new(match self.choice(model)? {
            Choice::Cpu => Box::new(Cpu::new(threads)?),
            Choice::Gpu { for_layer } => {
                if let Some(layer) = for_layer {
                    info!("[{layer}] has `engine = gpu`, so the whole model runs on the GPU");
                }
                on_gpu::open(self.device, ranks.local()[0])?
            }
        });
        learner.seed = self.seed.unwrap_or(0);
        Ok(learner)
    }

    /// It loads no driver, so a GPU has the default limits.
    pub(crate) fn compiler(&self, model: &Model) -> Result<Box<dyn Compiler>> {
        match self.choice(Some(model))? {
            Choice::Cpu => Ok(Box::new(Cpu::new(self.for_engine()?.threads)?)),
            Choice::Gpu { .. } => on_gpu::compiler(),
        }
    }
}

#[cfg(feature = "gpu")]
mod on_gpu {
    use anyhow::Result;
    use serde_json::json;
    use tracing::info;

    use crate::engine::gpu::{Gpu, Limits, descriptions};
    use crate::engine::{Compiler, Engine};
    use crate::run::wording::{Table, Worded};

    pub fn open(device: Option<usize>, turn: usize) -> Result<Box<dyn Engine>> {
        let (gpu, it) = Gpu::open(device, turn)?;
        let note = if it.is_software() {
            ", a software device that is far slower than --engine cpu"
        } else {
            ""
        };
        info!("Running on the GPU {} through {}{note}", it.name, it.api);
        Ok(Box::new(gpu))
    }

    pub fn compiler() -> Result<Box<dyn Compiler>> {
        Ok(Box::new(Limits::default()))
    }

    pub fn devices() -> Result<Worded> {
        let (devices, mut listed) = (descriptions(), Vec::new());
        let mut table = Table::new(
            &["device", "name", "kind", "API", "driver", "largest buffer"],
            5,
        );
        for (number, it) in devices.iter().enumerate() {
            let buffer = format!("{} MB", it.binding_bytes >> 20);
            table.row(
                [
                    &number.to_string(),
                    &it.name,
                    it.kind,
                    it.api,
                    &it.driver,
                    &buffer,
                ]
                .map(str::to_owned),
            );
            listed.push(json!(it));
            listed[number]["device"] = number.into();
        }
        let text = match devices.is_empty() {
            true => "No GPU was found: there is no Vulkan or Metal driver, or it has no device."
                .to_owned(),
            false => table.to_string(),
        };
        Ok(Worded {
            text,
            json: json!({"devices": listed}),
        })
    }
}

#[cfg(not(feature = "gpu"))]
mod on_gpu {
    use anyhow::{Result, bail};

    use crate::diagnostic::Failure;
    use crate::engine::{Compiler, Engine};
    use crate::run::wording::Worded;

    fn absent<T>() -> Result<T> {
        bail!(Failure::Device("this build has no GPU engine\nhelp: build it with the feature `gpu`, or use --engine cpu".to_owned()))
    }

    pub fn open(_: Option<usize>, _: usize) -> Result<Box<dyn Engine>> {
        absent()
    }

    pub fn compiler() -> Result<Box<dyn Compiler>> {
        absent()
    }

    pub fn devices() -> Result<Worded> {
        absent()
    }
}
