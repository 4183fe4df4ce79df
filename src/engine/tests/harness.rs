//! Takes one small network through every check.

use std::fmt;
use std::rc::Rc;

use anyhow::Result;
use fastrand::Rng;

use crate::config::Section;
use crate::diagnostic::{Diagnostics, Span};
use crate::engine::Engine;
use crate::engine::inference::Inference;
use crate::engine::interface::{Attempt, Batch};
use crate::engine::options::Options;
use crate::engine::strategy::Strategy;
use crate::engine::training::{Planner, Training};
use crate::graph::{Descent, Looping, Watch};
use crate::ir::{
    Builder, Graph, Id, Knob, Node, Op, Part, RandomStream, Scoring, Window, evaluate,
};
use crate::layers::Optimizer;
use crate::weights::{Initializer, Role, Store, TensorType, WeightSpec};

/// A graph under construction. Building it again, for any number of rows, makes the same choices.
pub struct Net {
    pub b: Builder,
    pub rng: Rng,
    pub rows: usize,
    pub specs: Vec<WeightSpec>,
    inputs: usize,
}

impl Net {
    /// With a leading axis of samples.
    pub fn input(&mut self, shape: &[usize]) -> Result<Id> {
        self.inputs += 1;
        self.b
            .input(self.inputs - 1, &[&[self.rows], shape].concat())
    }

    /// Uniform values that are small enough for a sum over all axes but the last to stay near 1.
    pub fn weight(&mut self, shape: &[usize]) -> Result<Id> {
        let summed: usize = shape.iter().rev().skip(1).product();
        let mut rng = Rng::with_seed(self.specs.len() as u64);
        let values = (0..shape.iter().product())
            .map(|_| (2.0 * rng.f32() - 1.0) * (3.0 / summed as f32).sqrt());
        let name = format!("test/{}", self.specs.len());
        self.specs.push(WeightSpec::new(
            name,
            shape,
            Role::Kernel,
            Initializer::Values(values.collect()),
        ));
        self.b.param(self.specs.len() - 1, shape)
    }

    pub fn frozen(&mut self, shape: &[usize], dtype: TensorType) -> Result<Id> {
        let weight = self.weight(shape)?;
        let spec = self.specs.last_mut().unwrap();
        (spec.trainable, spec.dtype) = (false, dtype);
        Ok(weight)
    }

    /// An input times a weight, so that whatever reads it must pass a gradient back.
    pub fn probe(&mut self, shape: &[usize]) -> Result<Id> {
        let (input, weight) = (self.input(shape)?, self.weight(&[shape.iter().product()])?);
        let weight = self.b.reshape(weight, shape)?;
        self.b.mul(input, weight)
    }
}

pub fn window(
    size: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    [top, bottom, left, right]: [usize; 4],
) -> Window {
    Window {
        size,
        stride,
        dilation,
        pad_before: [top, left],
        pad_after: [bottom, right],
    }
}

pub fn optimizer(keys: &[(&str, &str)]) -> Optimizer {
    let span = Span::on_command_line("");
    let mut section = Section::new("optimizer", span.clone());
    keys.iter()
        .for_each(|(key, value)| section.set_implied(key, value, &span));
    Optimizer::parse(Some(&section), None, &mut Diagnostics::default()).unwrap()
}

/// Under an emulator, only what depends on the processor is worth its time.
pub fn is_emulated() -> bool {
    std::env::var_os("TRAINER_TEST_EMULATED").is_some()
}

type Build<'a> = &'a dyn Fn(&mut Net) -> Result<Id>;

pub struct Case<'a> {
    pub name: String,
    seed: u64,
    batch: usize,
    build: Build<'a>,
    pub specs: Vec<WeightSpec>,
    /// Per input, all of the batch.
    data: Vec<Vec<f32>>,
}

type MakeEngine = dyn Fn(&Options) -> Box<dyn Engine>;

/// How to run a step.
#[derive(Clone)]
pub struct Setup {
    name: String,
    engine: Rc<MakeEngine>,
    pub options: Options,
    pub strategy: Option<Strategy>,
    /// What its products may lose by rounding their operands, beyond the error of floats.
    pub rounding: f64,
}

impl Setup {
    pub fn new(name: String, engine: impl Fn(&Options) -> Box<dyn Engine> + 'static) -> Self {
        Self {
            name,
            engine: Rc::new(engine),
            options: Options::default(),
            strategy: None,
            rounding: 0.0,
        }
    }

    pub fn engine(&self) -> Box<dyn Engine> {
        (self.engine)(&self.options)
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{}, {:?}, {:?}",
            self.name, self.options, self.strategy
        )
    }
}

impl<'a> Case<'a> {
    pub fn new(name: &str, seed: u64, batch: usize, build: Build<'a>) -> Self {
        let mut case = Self {
            name: name.to_owned(),
            seed,
            batch,
            build,
            specs: Vec::new(),
            data: Vec::new(),
        };
        let (graph, specs) = case
            .lower(batch)
            .unwrap_or_else(|error| panic!("{name}: {error}"));
        let mut rng = Rng::with_seed(seed);
        case.data = graph
            .inputs()
            .iter()
            .map(|&id| {
                (0..graph[id].size())
                    .map(|_| 2.0 * rng.f32() - 1.0)
                    .collect()
            })
            .collect();
        case.specs = specs;
        case
    }

    /// The loss is a random projection of the result.
    pub fn lower(&self, rows: usize) -> Result<(Graph, Vec<WeightSpec>)> {
        let mut net = Net {
            b: Builder::new(),
            rng: Rng::with_seed(self.seed),
            rows,
            specs: Vec::new(),
            inputs: 0,
        };
        let result = (self.build)(&mut net)?;
        let shape = net.b.shape(result).to_vec();
        let direction = net.b.input(net.inputs, &shape)?;
        let projected = net.b.mul(result, direction)?;
        let loss = net.b.sum_all(projected)?;
        let scoring = Scoring {
            loss: Some(loss),
            objective: Some(loss),
            ..Scoring::default()
        };
        Ok((
            net.b.finish_as(Graph {
                scoring,
                outputs: vec![result],
                ..Graph::default()
            }),
            net.specs,
        ))
    }

    pub fn store(&self, optimizer: &Optimizer) -> Store {
        let mut store = Store::initialize(&self.specs, 0).unwrap();
        store.allocate_state(optimizer.state_names().len());
        store.set_youth(&Default::default());
        store
    }

    pub fn fill(&self) -> impl Fn(std::ops::Range<usize>, &mut [&mut [f32]]) -> Result<()> + Sync {
        let (inputs, batch) = (&self.data, self.batch);
        move |rows, slots| {
            for (slot, data) in slots.iter_mut().zip(inputs) {
                slot.copy_from_slice(&data[rows.start * data.len() / batch..][..slot.len()]);
            }
            Ok(())
        }
    }

    pub fn training(&self, optimizer: &Optimizer, setup: &Setup) -> Result<Training> {
        let lower = |rows| Ok(self.lower(rows)?.0);
        let engine = setup.engine();
        let planner = Planner::new(
            &*engine,
            &lower,
            self.batch,
            optimizer,
            &self.specs,
            &setup.options,
        );
        match setup.strategy {
            Some(strategy) => planner.plan(strategy, &Watch::default()),
            None => planner.choose(),
        }
    }

    pub fn whole_step(&self, optimizer: &Optimizer) -> Graph {
        let descent = Descent {
            optimizer,
            weights: &self.specs,
            loss_scaling: false,
            thin_rows: 512,
            looping: Looping::Unrolls,
            over_ranks: false,
        };
        descent
            .whole(self.lower(self.batch).unwrap().0, &Watch::default())
            .unwrap()
    }

    /// What becomes of a first training step on this engine, and the weights after it.
    pub fn attempt(
        &self,
        engine: &mut dyn Engine,
        optimizer: &Optimizer,
        setup: &Setup,
        loss_scale: f32,
    ) -> Result<(Attempt, Store)> {
        let (training, mut store) = (self.training(optimizer, setup)?, self.store(optimizer));
        let knobs = &|knob| match knob {
            Knob::LossScale => loss_scale,
            _ => optimizer.knob(knob, 0),
        };
        let batch = Batch {
            share: training.share,
            fill: &self.fill(),
            knobs,
            seed: 0,
            steps: 0,
        };
        let attempt = engine.train(&training.plan, &mut store, &batch)?;
        if let Some(device) = engine.device() {
            device.fetch(&mut store)?;
            device.forget();
        }
        Ok((attempt, store))
    }

    /// The loss and the weights after a first training step.
    pub fn step(&self, optimizer: &Optimizer, setup: &Setup) -> Result<(f32, Store)> {
        let (attempt, store) = self.attempt(&mut *setup.engine(), optimizer, setup, 1.0)?;
        assert_eq!(attempt.is_applied, attempt.loss.is_finite());
        Ok((attempt.loss, store))
    }

    pub fn outputs(&self, setup: &Setup) -> Vec<f32> {
        let (mut engine, forward) = (setup.engine(), self.lower(self.batch).unwrap().0);
        let inference =
            Inference::compile(&*engine, &forward, &self.specs, &setup.options).unwrap();
        let store = self.store(&Optimizer::default());
        let readings = engine.infer(&*inference.program, &store, self.batch, &self.fill());
        readings.unwrap().outputs[0].to_vec()
    }

    /// The values of the graph's results. The rate is 1, and optimizer state is zero.
    fn reference(&self, graph: &Graph, weights: &[Vec<f64>]) -> Vec<Vec<f64>> {
        let source = |node: &Node| match node.op {
            Op::Input(slot) => widened(&self.data[slot]),
            Op::Knob(_) => vec![1.0],
            Op::Param(param) if param.part == Part::Values => weights[param.weight].clone(),
            Op::Random(stream) => (0..node.size())
                .map(|index| RandomStream::new(0, 0, stream).at(index as u32).into())
                .collect(),
            _ => vec![0.0; node.size()],
        };
        let values = evaluate(graph, &source).unwrap();
        graph
            .results()
            .map(|id| values[id.0].iter().copied().collect())
            .collect()
    }

    /// Checks the gradients, then inference and a step of plain descent under each setup.
    pub fn check(&self, setups: &[Setup]) {
        // With a rate of 1, a weight changes by minus its gradient.
        let descent = optimizer(&[("type", "sgd"), ("learning_rate", "1")]);
        let weights: Vec<_> = self
            .store(&descent)
            .weights
            .iter()
            .map(|weight| widened(&weight.to_floats()))
            .collect();
        let forward = self.lower(self.batch).unwrap().0;
        let expected = self.reference(&forward, &weights);
        let step = self.whole_step(&descent);
        let mut gradients: Vec<_> = weights
            .iter()
            .map(|weight| vec![0.0; weight.len()])
            .collect();
        for (&(param, _), updated) in step
            .updates
            .iter()
            .zip(&self.reference(&step, &weights)[1..])
        {
            gradients[param.weight] = difference(&weights[param.weight], updated);
        }

        let mut rng = Rng::with_seed(self.seed);
        for (index, gradient) in gradients
            .iter()
            .enumerate()
            .filter(|&(index, _)| self.specs[index].trainable && !is_emulated())
        {
            const EPSILON: f64 = 1e-8;
            let direction: Vec<_> = gradient.iter().map(|_| 2.0 * rng.f64() - 1.0).collect();
            let loss_at = |distance: f64| {
                let mut moved = weights.clone();
                moved[index]
                    .iter_mut()
                    .zip(&direction)
                    .for_each(|(weight, step)| *weight += distance * step);
                self.reference(&forward, &moved)[0][0]
            };
            let measured = (loss_at(EPSILON) - loss_at(-EPSILON)) / (2.0 * EPSILON);
            let derived: f64 = gradient
                .iter()
                .zip(&direction)
                .map(|(slope, step)| slope * step)
                .sum();
            let norm = gradient
                .iter()
                .map(|slope| slope * slope)
                .sum::<f64>()
                .sqrt();
            assert!(
                (measured - derived).abs() < 1e-5 * (1.0 + norm),
                "{}: weight {index} has slope {measured}, derived {derived}",
                self.name
            );
        }

        for setup in setups {
            let label = format!("{} with {setup:?}", self.name);
            assert_close(
                &widened(&self.outputs(setup)),
                &expected[2],
                2e-5 + setup.rounding,
                &format!("the output of {label}"),
            );

            let (_, stepped) = self.step(&descent, setup).unwrap();
            for (index, weight) in stepped.weights.iter().enumerate() {
                let change = difference(&weights[index], &widened(&weight.to_floats()));
                assert_close(
                    &change,
                    &gradients[index],
                    1e-4 + setup.rounding,
                    &format!("gradient {index} of {label}"),
                );
            }
        }
    }
}

pub fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn difference(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

/// Within `tolerance` of the largest expected value, or of 1 if that is less.
pub fn assert_close(found: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let allowed = tolerance
        * expected
            .iter()
            .fold(1.0, |largest, value| value.abs().max(largest));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= allowed,
            "{what}: element {index} is {found}, not {expected}"
        );
    }
}
