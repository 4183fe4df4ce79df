//! Convolutions as products. Their patches are a view of the input, so they are read in place.

use super::contraction::Factors;
use super::kernel::{Emitter, Kernel};
use crate::engine::cpu::tuning::MOST_DEPTHWISE_TAPS;
use crate::ir::{Node, Op, Window};
use crate::program::{Epilogue, Map, View};

/// Groups are the batch axis of the product, and the first axis of `image` and `other`.
struct Convolution {
    window: Window,
    groups: usize,
    is_depthwise: bool,
    image: View,
    /// The filter, or the gradient of the output.
    other: View,
}

impl Emitter<'_> {
    /// Unless it is transposed, the input is already padded.
    pub fn convolve(
        &mut self,
        node: &Node,
        window: Window,
        groups: usize,
        out: &View,
        epilogue: Epilogue,
    ) {
        let filter = if matches!(node.op, Op::ConvFilterGrad { .. }) {
            node
        } else {
            &self.graph[node.inputs[1]]
        };
        let is_depthwise = groups > 1
            && filter.shape[2..] == [1, groups]
            && window.size[0] * window.size[1] <= MOST_DEPTHWISE_TAPS;
        let other = if is_depthwise {
            self.view(node.inputs[1])
        } else {
            self.raw_view(node.inputs[1])
        };
        let (image, other) = (
            grouped(&self.view(node.inputs[0]), groups),
            grouped(&other, groups),
        );
        let convolution = Convolution {
            window,
            groups,
            is_depthwise,
            image,
            other,
        };
        if matches!(node.op, Op::ConvTranspose { .. }) {
            return self.transposed(&convolution, out, epilogue);
        }
        let (out, epilogue) = (
            grouped(out, groups),
            epilogue.arranged(|view| grouped(view, groups)),
        );
        let Convolution { image, other, .. } = convolution;
        let patches_for = |pixels: &View| {
            let steps = |axis: usize| {
                [
                    (pixels.shape[axis + 2], window.stride[axis] as isize),
                    (window.size[axis], window.dilation[axis] as isize),
                ]
            };
            patches(&image, [0, 1].map(steps))
        };
        match (&node.op, is_depthwise) {
            (Op::Conv { .. }, _) => {
                self.weigh_patches(is_depthwise, patches_for(&out), other, &out, epilogue)
            }
            (_, true) => {
                self.depthwise_filter_gradient(&patches_for(&other), &other, &out, &epilogue)
            }
            (_, false) => self.weigh_patches(
                false,
                patches_for(&other).permuted(&[0, 4, 5, 6, 1, 2, 3]),
                other,
                &out,
                epilogue,
            ),
        }
    }

    fn weigh_patches(
        &mut self,
        is_depthwise: bool,
        a: View,
        b: View,
        out: &View,
        epilogue: Epilogue,
    ) {
        if is_depthwise {
            self.depthwise(&a, &b, out, &epilogue);
        } else {
            self.contract(
                Factors {
                    a,
                    b,
                    batch_axes: 1,
                    prepacked: false,
                },
                out,
                epilogue,
            );
        }
    }

    fn transposed(&mut self, convolution: &Convolution, out: &View, mut epilogue: Epilogue) {
        let Convolution {
            ref window,
            groups,
            is_depthwise,
            ref image,
            ref other,
        } = *convolution;
        let [rows, columns] =
            [0, 1].map(|axis| Phase::all(window, axis, image.shape[axis + 2], out.shape[axis + 1]));
        let reached = |phases: &[Phase]| phases.iter().map(|phase| phase.outputs).sum::<usize>();
        if reached(&rows) * reached(&columns) < out.shape[1] * out.shape[2] {
            self.fill_with_empty_sums(out, &mut epilogue);
        }
        for phases in rows
            .iter()
            .flat_map(|row| columns.iter().map(move |column| [row, column]))
        {
            let (mut origin, mut taps) = (image.clone(), other.permuted(&[0, 1, 2, 4, 3]));
            for (axis, phase) in phases.iter().enumerate() {
                origin = origin.sliced(axis + 2, phase.first_input, 1, 1);
                taps = taps.sliced(
                    axis + 1,
                    phase.first_tap,
                    phase.tap_step as isize,
                    phase.taps,
                );
            }
            let a = patches(
                &origin,
                phases.map(|phase| {
                    [
                        (phase.outputs, 1),
                        (phase.taps, -(phase.input_step as isize)),
                    ]
                }),
            );
            let along = |view: View, axis: usize| {
                view.sliced(
                    axis + 2,
                    phases[axis].first_output,
                    window.stride[axis] as isize,
                    phases[axis].outputs,
                )
            };
            let outputs = |view: &View| (0..2).fold(grouped(view, groups), along);
            self.weigh_patches(
                is_depthwise,
                a,
                taps,
                &outputs(out),
                epilogue.arranged(outputs),
            );
        }
    }

    /// For the outputs that no tap reaches; the others are then written again.
    fn fill_with_empty_sums(&mut self, out: &View, epilogue: &mut Epilogue) {
        let mut map = Map::default();
        if let Some(addend) = epilogue.addend.as_mut().filter(|_| !epilogue.relu) {
            // Later steps read the copy, which is then free if nothing else needs the addend.
            map = Map::copy(&std::mem::replace(addend, out.clone()), out);
        } else {
            let nothing = map.read(&self.program.constant(0.0), &out.shape);
            map.finish_product(nothing, epilogue, out);
        }
        self.push(Kernel::Map(map));
    }
}

/// `[a, b, c, channels]` as `[groups, a, b, c, channels / groups]`.
fn grouped(view: &View, groups: usize) -> View {
    let (channels, stride) = view.axis(3);
    let each = channels / groups;
    view.with_axes([
        (groups, each as isize * stride),
        view.axis(0),
        view.axis(1),
        view.axis(2),
        (each, stride),
    ])
}

/// `[groups, N, H, W, C]` as `[groups, N, rows, columns, row taps, column taps, C]`. For height and
/// for width, `steps` has the count and the step of the outputs, then those of the taps.
fn patches(image: &View, steps: [[(usize, isize); 2]; 2]) -> View {
    let along = |axis: usize, which: usize| {
        (
            steps[axis][which].0,
            steps[axis][which].1 * image.strides[axis + 2],
        )
    };
    image.with_axes([
        image.axis(0),
        image.axis(1),
        along(0, 0),
        along(1, 0),
        along(0, 1),
        along(1, 1),
        image.axis(4),
    ])
}

/// Along one axis, outputs of a transposed convolution that lie a stride apart and have the same
/// taps on the input. They are an ordinary convolution with no wasted zeros.
struct Phase {
    first_output: usize,
    outputs: usize,
    first_tap: usize,
    tap_step: usize,
    taps: usize,
    /// What the first tap of the first output reads; each further tap reads `input_step` earlier.
    first_input: usize,
    input_step: usize,
}

impl Phase {
    /// Outputs with no tap on the input are in none.
    fn all(window: &Window, axis: usize, inputs: usize, outputs: usize) -> Vec<Phase> {
        let (stride, dilation) = (window.stride[axis], window.dilation[axis]);
        let tap_step = (1..stride)
            .find(|step| (step * dilation).is_multiple_of(stride))
            .unwrap_or(stride);
        let source = |output: usize, tap: usize| {
            let position = (output + window.pad_before[axis]).checked_sub(tap * dilation)?;
            (position.is_multiple_of(stride) && position / stride < inputs)
                .then_some(position / stride)
        };
        let mut phases: Vec<Phase> = Vec::new();
        for output in (0..stride.min(outputs)).flat_map(|first| (first..outputs).step_by(stride)) {
            let mut sources =
                (0..window.size[axis]).filter_map(|tap| Some((tap, source(output, tap)?)));
            let Some((first_tap, first_input)) = sources.next() else {
                continue;
            };
            let taps = 1 + sources.count();
            match phases.last_mut() {
                Some(last)
                    if (
                        last.first_output + last.outputs * stride,
                        last.first_tap,
                        last.taps,
                    ) == (output, first_tap, taps) =>
                {
                    last.outputs += 1
                }
                _ => phases.push(Phase {
                    first_output: output,
                    outputs: 1,
                    first_tap,
                    tap_step,
                    taps,
                    first_input,
                    input_step: tap_step * dilation / stride,
                }),
            }
        }
        phases
    }
}
