//! A program with its kernels prepared for one instruction set.

use std::mem::take;

use anyhow::Result;

use super::cold::cold_buffers;
use super::nest::Routines;
use super::routine::Library;
use super::simd::Isa;
use super::steps::{StepProfile, Steps};
use crate::compile::{Program, View};

pub struct Executable {
    pub isa: Isa,
    pub library: Library,
    pub inputs: Vec<View>,
    pub outputs: Vec<View>,
    pub layers: Vec<String>,
    pub steps: Steps,
    /// Of the graph that it was made from.
    pub nodes: usize,
}

impl Executable {
    pub fn new(mut program: Program, isa: Isa) -> Result<Self> {
        let (cold, mut routines) = (cold_buffers(&mut program), Routines::new(isa));
        Ok(Self {
            isa,
            inputs: program.inputs.clone(),
            outputs: program.outputs.clone(),
            layers: take(&mut program.layers),
            nodes: program.nodes,
            steps: Steps::new(program, 0, cold, &mut routines),
            library: routines.writer.finish()?,
        })
    }

    /// So many copies of the program ran `at_once`.
    pub fn profile(&self, at_once: usize) -> Vec<StepProfile> {
        self.steps.profile(&self.layers, 1.0 / at_once as f64)
    }
}
