//! Convolutions, pools and resizing, on images with their channels first.

use anyhow::Result;

use super::tensors::{Emitter, integer, integers, text};
use crate::formats::onnx::proto::Attribute;
use crate::ir::{Node, Op, Pooling, Resize, Window};

fn sliding(window: &Window, pad_after: [usize; 2]) -> Vec<Attribute> {
    vec![
        integers("kernel_shape", &window.size),
        integers("strides", &window.stride),
        integers("pads", &[window.pad_before, pad_after].concat()),
    ]
}

impl Emitter<'_> {
    pub fn windowed(&mut self, node: &Node, image: String) -> Result<String> {
        let (from, to) = (
            &self.graphs[0][node.inputs[0]].shape[1..3],
            &node.shape[1..3],
        );
        // How far so many windows reach.
        let reach = |window: &Window, counts: &[usize], axis: usize| {
            (counts[axis] - 1) * window.stride[axis] + window.span(axis)
        };
        Ok(match &node.op {
            Op::Conv { window, groups } | Op::ConvTranspose { window, groups } => {
                let mut attributes = sliding(window, window.pad_after);
                attributes.extend([
                    integers("dilations", &window.dilation),
                    integer("group", *groups),
                ]);
                let operands = [image, self.get(node.inputs[1], &[3, 2, 0, 1])?];
                if matches!(node.op, Op::Conv { .. }) {
                    return Ok(self.op("Conv", &operands, attributes));
                }
                let unreached = [0, 1].map(|axis| {
                    to[axis] + window.pad_before[axis] + window.pad_after[axis]
                        - reach(window, from, axis)
                });
                attributes.push(integers("output_padding", &unreached));
                self.op("ConvTranspose", &operands, attributes)
            }
            Op::Pool { kind, window } => {
                // Runtimes refuse padding that no window covers.
                let covered = [0, 1].map(|axis| {
                    reach(window, to, axis).saturating_sub(from[axis] + window.pad_before[axis])
                });
                self.op(
                    if *kind == Pooling::Max {
                        "MaxPool"
                    } else {
                        "AveragePool"
                    },
                    &[image],
                    sliding(window, covered),
                )
            }
            &Op::Resize(resize) => self.resize(resize, image, from, to),
            _ => unreachable!("it has no window"),
        })
    }

    fn resize(&mut self, resize: Resize, image: String, from: &[usize], to: &[usize]) -> String {
        let repeats =
            !resize.align_corners && (0..2).all(|axis| to[axis].is_multiple_of(from[axis]));
        // Between pixels, runtimes round in ways of their own.
        if !resize.bilinear && !repeats {
            return (0..2).fold(image, |image, axis| {
                let places = self.list(
                    (0..to[axis]).map(|place| resize.taps(place, from[axis], to[axis]).0 as i64),
                );
                self.op("Gather", &[image, places], vec![integer("axis", 2 + axis)])
            });
        }
        let mapping = match resize {
            Resize {
                align_corners: true,
                ..
            } => "align_corners",
            Resize {
                half_pixel: false,
                bilinear: true,
                ..
            } => "asymmetric",
            _ => "half_pixel",
        };
        let mode = if resize.bilinear { "linear" } else { "nearest" };
        let operands = [
            image,
            String::new(),
            String::new(),
            self.list(to.iter().map(|&it| it as i64)),
        ];
        self.op(
            "Resize",
            &operands,
            vec![
                text("mode", mode),
                text("coordinate_transformation_mode", mapping),
                integers("axes", &[2, 3]),
            ],
        )
    }
}
