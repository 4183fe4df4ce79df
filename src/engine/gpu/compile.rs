//! A graph as a list of dispatches. Making it needs a device's limits, and no device.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Result, bail};

use super::heaps::{Constants, Contents, Heap, Layout, Page, Places};
use super::kernels::{TABLE_WORDS, launches};
use super::limits::Limits;
use super::rewrites::{Kernel, Program, Streams, to_program};
use super::tuning::{DISPATCH_BYTES, FUSIONS, NODE_BYTES, SHADER_BYTES, TARGET};
use crate::diagnostic::Failure;
use crate::engine::interface::{Compiler, Cost, DeviceCost, Executable, StepProfile};
use crate::engine::options::Options;
use crate::engine::target::Target;
use crate::graph::{Segments, Watch, recompute, to_kernel_ops};
use crate::ir::{Graph, Knob, Scoring, decomposed};
use crate::program::{View, Work};
use crate::weights::WeightSpec;

/// A shader counts elements in 32 bits, with room for the edges of tiles.
const MOST_ELEMENTS: usize = 1 << 30;
/// A dispatch's table starts at a multiple of this, which suits every device.
const TABLE_ALIGNMENT: usize = 64;

pub struct Compiled {
    pub actions: Vec<Action>,
    /// Each text once, with the number of pages that it binds.
    pub shaders: Vec<(Arc<str>, usize)>,
    pub page_lists: Vec<Vec<Page>>,
    pub tables: Vec<u32>,
    pub arena: Layout,
    pub constants: Constants,
    pub stored: BTreeMap<Heap, Arc<Contents>>,
    pub ends: Ends,
    pub layers: Arc<[String]>,
    /// For each action, its seconds and its runs while they are timed.
    pub times: Arc<Mutex<Vec<(f64, u64)>>>,
    /// What it has on the device, from its first run on.
    pub loaded: OnceLock<Loaded>,
    driver_bytes: u64,
    nodes: usize,
}

/// The words of the arena that a program is given, and those that it gives.
pub struct Ends {
    pub inputs: Vec<Range<usize>>,
    pub knobs: Vec<(Knob, usize)>,
    pub streams: Option<(Streams, usize)>,
    pub scoring: Scoring<Range<usize>>,
    pub outputs: Vec<Range<usize>>,
}

pub struct Loaded {
    pub pipelines: Vec<wgpu::ComputePipeline>,
    pub tables: wgpu::Buffer,
    pub constants: Vec<wgpu::Buffer>,
}

pub enum Action {
    Dispatch(Dispatch),
    Exchange(Heap, Range<usize>),
}

pub struct Dispatch {
    /// Places in `shaders`, `page_lists` and `tables`.
    pub shader: usize,
    pub pages: usize,
    pub table: usize,
    pub groups: [u32; 2],
    pub bytes_moved: u64,
    kind: &'static str,
    layer: usize,
    flops: u64,
}

impl Compiler for Limits {
    fn target(&self) -> Target {
        TARGET
    }

    fn compile(
        &self,
        graph: Graph,
        weights: &[WeightSpec],
        options: &Options,
        segments: Option<Segments>,
        watch: &Watch,
    ) -> Result<Box<dyn Executable>> {
        let graph = to_kernel_ops(graph, TARGET.large_tensor, |b, _, node, inputs| {
            decomposed(b, node, inputs)
        })?;
        let graph = watch.graph("decompose", graph);
        let graph = watch.graph("recompute", recompute(graph, segments, TARGET.large_tensor));
        let mut culprit = 0;
        for fusion in FUSIONS {
            let (program, streams) = to_program(&graph, weights, options, (self, fusion), watch)?;
            match Compiled::new(program, streams, &graph, weights, self) {
                Ok(compiled) => {
                    watch.lines("shaders", || compiled.list());
                    return Ok(Box::new(compiled));
                }
                Err(layer) => culprit = layer,
            }
        }
        bail!(Failure::Memory(format!(
            "the layer `{}` is too large for this GPU, where one step can reach {} buffers of {} MB, and 2^30 values\n\
             help: use a smaller layer or batch, or --engine cpu",
            graph.layers[culprit],
            self.bindings,
            self.page >> 18
        )))
    }
}

/// Numbers things in the order in which they first come.
struct Numbering<T>(HashMap<T, usize>);

impl<T: Hash + Eq> Numbering<T> {
    fn of(&mut self, thing: T) -> usize {
        let next = self.0.len();
        *self.0.entry(thing).or_insert(next)
    }

    fn in_order(self) -> Vec<T> {
        let by_number =
            BTreeMap::from_iter(self.0.into_iter().map(|(thing, number)| (number, thing)));
        by_number.into_values().collect()
    }
}

impl Compiled {
    /// Gives the layer of a step that is beyond the limits, if there is one.
    fn new(
        program: Program,
        streams: Streams,
        graph: &Graph,
        weights: &[WeightSpec],
        limits: &Limits,
    ) -> Result<Self, usize> {
        let mut places = Places::new(&program.buffers, weights, limits.page);
        let (mut shaders, mut page_lists) = (Numbering(HashMap::new()), Numbering(HashMap::new()));
        let (mut actions, mut tables) = (Vec::new(), Vec::new());
        for mut step in program.steps {
            if step.kernel.elements() > MOST_ELEMENTS {
                return Err(step.layer);
            }
            if let Kernel::Exchange(values) = &step.kernel {
                let (heap, words) = places.of(values.buffer);
                actions.push(Action::Exchange(heap, words));
            }
            let launches =
                launches(&step.kernel, step.layer, &mut places, limits).ok_or(step.layer)?;
            let flops = step.kernel.flops() / launches.len().max(1) as u64;
            for launch in launches {
                actions.push(Action::Dispatch(Dispatch {
                    shader: shaders.of((launch.text.into(), launch.pages.len())),
                    pages: page_lists.of(launch.pages),
                    table: tables.len(),
                    groups: launch.groups,
                    bytes_moved: launch.bytes_moved,
                    kind: step.kernel.name(),
                    layer: step.layer,
                    flops,
                }));
                tables.extend(launch.table);
                tables.resize(tables.len().next_multiple_of(TABLE_ALIGNMENT), 0);
            }
        }
        // Every binding of a table has the full size.
        tables.resize(tables.len() + TABLE_WORDS, 0);
        let mut words = |view: &View| {
            let start = places.of(view.buffer).1.start + view.offset;
            start..start + view.size()
        };
        let mut inputs = Vec::from_iter(program.ends.inputs.iter().map(&mut words));
        let ends = Ends {
            streams: inputs
                .pop_if(|_| !streams.is_empty())
                .map(|keys| (streams, keys.start)),
            inputs,
            knobs: program
                .ends
                .knobs
                .iter()
                .map(|(knob, view)| (*knob, words(view).start))
                .collect(),
            scoring: program.ends.scoring.map(&mut words),
            outputs: program.ends.outputs.iter().map(words).collect(),
        };
        Ok(Self {
            times: Arc::new(vec![(0.0, 0); actions.len()].into()),
            actions,
            shaders: shaders.in_order(),
            page_lists: page_lists.in_order(),
            tables,
            arena: Layout::of(program.arena_size, limits.page),
            constants: places.constants,
            stored: places
                .stored
                .into_iter()
                .map(|(heap, contents)| (heap, contents.into()))
                .collect(),
            ends,
            layers: graph.layers.clone().into(),
            loaded: OnceLock::new(),
            driver_bytes: limits.driver_bytes,
            nodes: graph.nodes.len(),
        })
    }

    pub fn dispatches(&self) -> impl Iterator<Item = (usize, &Dispatch)> {
        self.actions
            .iter()
            .enumerate()
            .filter_map(|(index, action)| match action {
                Action::Dispatch(dispatch) => Some((index, dispatch)),
                Action::Exchange(..) => None,
            })
    }

    /// A line for each dispatch, then each shader.
    fn list(&self) -> Vec<String> {
        let line = |(_, it): (_, &Dispatch)| {
            format!(
                "// {} by shader {}, in {:?} workgroups  # {}",
                it.kind, it.shader, it.groups, self.layers[it.layer]
            )
        };
        let texts = self
            .shaders
            .iter()
            .enumerate()
            .flat_map(|(number, (text, _))| {
                [String::new(), format!("// shader {number}")]
                    .into_iter()
                    .chain(text.lines().map(|line| line.trim().to_owned()))
            });
        self.dispatches().map(line).chain(texts).collect()
    }

    /// With `-v`, it logs each dispatch too.
    pub fn profile(&self) -> Vec<StepProfile> {
        let times = self.times.lock().unwrap_or_else(PoisonError::into_inner);
        let profile = |(index, it): (usize, &Dispatch)| {
            let ((seconds, runs), layer) = (times[index], self.layers[it.layer].clone());
            let microseconds = 1e6 * seconds / runs.max(1) as f64;
            let [flops, bytes] =
                [it.flops, it.bytes_moved].map(|count| count as f64 / microseconds / 1e3);
            tracing::debug!(
                "{microseconds:9.1} µs {flops:6.1} GFLOP/s {bytes:6.1} GB/s  {layer} {} shader {}",
                it.kind,
                it.shader
            );
            StepProfile {
                layer,
                kind: it.kind,
                seconds,
                flops: it.flops * runs,
            }
        };
        self.dispatches().map(profile).collect()
    }
}

impl Executable for Compiled {
    fn cost(&self) -> Cost {
        let stored = |is_wanted: fn(&Heap) -> bool| {
            let heaps = self.stored.iter().filter(|(heap, _)| is_wanted(heap));
            heaps.map(|(_, contents)| contents.layout.bytes()).sum()
        };
        let ends = self
            .ends
            .inputs
            .iter()
            .chain(self.ends.scoring.iter())
            .chain(&self.ends.outputs);
        let steps = self.actions.len() as u64;
        let code = steps * DISPATCH_BYTES + self.shaders.len() as u64 * SHADER_BYTES;
        Cost {
            activations: self.arena.bytes(),
            constants: 2 * self.constants.layout.bytes(),
            shared_scratch: 0,
            per_thread: 0,
            running: code,
            waiting: code,
            compiling: self.nodes as u64 * NODE_BYTES + self.driver_bytes,
            steps,
            streamed: None,
            device: DeviceCost {
                weights: stored(|heap| *heap == Heap::Values),
                state: stored(|heap| matches!(heap, Heap::State(_))),
                // Once as they are read, and once for each of two batches on their way.
                in_transit: 3 * ends.map(|words| 4 * words.len() as u64).sum::<u64>(),
                driver: self.driver_bytes,
            },
        }
    }
}
