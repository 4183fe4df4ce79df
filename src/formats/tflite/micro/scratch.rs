//! What an operator needs only while it runs: the most that any of its kernels asks for.
//!
//! The sizes are those of the buffer-size functions of CMSIS-NN, and of ESP-NN for the ESP32, its S3
//! and its P4, in their releases from 2023 to 2026. Where a release chooses among several ways by
//! the shapes, the choice is repeated only if it saves much.

use crate::formats::tflite::format::{Builtin, Field, Model, Operator, Type};

const KB: usize = 1024;
/// Covers the alignment and the margins that kernels add.
const SLACK: usize = 128;

pub fn scratch_bytes(model: &Model, operator: &Operator, esp_nn: bool) -> usize {
    use Builtin::*;
    let output = &model.tensors[operator.outputs[0]];
    let channels = output.shape.last().map_or(1, |&size| size.max(1));
    let (wide, quantized) = (output.kind == Type::INT16, output.kind.levels().is_some());
    let esp_nn = esp_nn && output.kind == Type::INT8;
    let bytes = match (operator.kind, Convolution::of(model, operator)) {
        (Mean | Sum | ReduceMax | ReduceMin, _) if !quantized => 0,
        (AddN, _) => 8 * operator.inputs.len(),
        _ if !quantized => return 0,
        (Conv2D | FullyConnected, Some(conv)) => {
            // ESP-NN takes a dense layer with a scale for each unit as a convolution.
            let filter = operator
                .input(1)
                .and_then(|it| model.tensors[it].quantization.as_ref());
            let is_conv = operator.kind == Conv2D || filter.is_some_and(|it| it.scales.len() > 1);
            let esp = (esp_nn && is_conv).then(|| conv.in_esp_nn());
            // CMSIS-NN holds four patches, or two that are widened to 16 bits.
            let patches = (operator.kind == Conv2D).then(|| conv.patch().next_multiple_of(16));
            let patches = patches.unwrap_or(channels) * if wide { 8 } else { 4 };
            patches.max(esp.unwrap_or(0))
        }
        (DepthwiseConv2D, Some(conv)) => {
            let esp = esp_nn.then(|| conv.depthwise_in_esp_nn());
            conv.depthwise_in_cmsis_nn().max(esp.unwrap_or(0))
        }
        (TransposeConv, Some(conv)) => {
            let sums = output.size() * if wide { 8 } else { 4 };
            // CMSIS-NN of early 2024 also holds every product before it adds them up.
            let products = 4 * conv.input.cells() * conv.filter.cells() * channels;
            conv.transposed_in_cmsis_nn().max(sums + products)
        }
        // Sums in int32.
        (Mean | Sum | ReduceMax | ReduceMin, _) => 4 * output.size(),
        (AveragePool2D, _) => 4 * channels,
        // A row of powers, or two look-up tables.
        (Softmax, _) if esp_nn => (4 * channels).max(2 * KB),
        (HardSwish | Logistic, _) if esp_nn => 512,
        _ => return 0,
    };
    bytes + SLACK
}

#[derive(Clone, Copy)]
struct Image {
    height: usize,
    width: usize,
    channels: usize,
}

impl Image {
    /// The rows of a dense layer count as one row of cells.
    fn of(shape: &[usize], is_dense: bool) -> Option<Self> {
        let (height, width, channels) = match *shape {
            [ref rows @ .., channels] if is_dense => (1, rows.iter().product(), channels),
            [_, height, width, channels] => (height, width, channels),
            _ => return None,
        };
        (height * width * channels > 0).then_some(Self {
            height,
            width,
            channels,
        })
    }

    fn cells(self) -> usize {
        self.height * self.width
    }
}

struct Convolution {
    input: Image,
    filter: Image,
    output: Image,
    /// Down, then across.
    strides: [usize; 2],
}

impl Convolution {
    fn of(model: &Model, operator: &Operator) -> Option<Self> {
        let is_dense = operator.kind == Builtin::FullyConnected;
        let image = |tensor: usize| Image::of(&model.tensors[tensor].shape, is_dense);
        let (mut filter, output) = (image(operator.input(1)?)?, image(operator.outputs[0])?);
        let mut input = image(operator.input(operator.kind.weighted()?.input)?)?;
        if is_dense {
            (filter.width, input.width, input.channels) = (1, output.width, filter.channels);
        }
        let stride = |field| operator.options.get(field).clamp(1, u16::MAX.into()) as usize;
        Some(Self {
            input,
            filter,
            output,
            strides: [Field::StrideHeight, Field::StrideWidth].map(stride),
        })
    }

    /// The input values under the filter.
    fn patch(&self) -> usize {
        self.filter.cells() * self.input.channels
    }

    /// The cells of the input with its padding, and `more` rows and columns.
    fn padded_cells(&self, more: [usize; 2]) -> usize {
        let Self { input, filter, .. } = self;
        let height = (self.output.height - 1) * self.strides[0] + filter.height;
        let width = (self.output.width - 1) * self.strides[1] + filter.width;
        (height.max(input.height) + more[0]) * (width.max(input.width) + more[1])
    }

    fn in_esp_nn(&self) -> usize {
        let Self { input, filter, .. } = self;
        let (depth, filters, patch) = (input.channels, self.output.channels, self.patch());
        let (cells, padded) = (self.output.cells(), self.padded_cells([0, 0]));
        // The ESP32 widens a band of patches to 16 bits.
        let band = ((cells + 1) * (2 * patch.next_multiple_of(4) + 4)).min(16 * KB);
        // The S3 and the P4 copy the filter, and often the input, to align or pad their channels.
        let is_pointwise = filter.cells() == 1 && self.strides == [1, 1];
        let copies = if is_pointwise {
            let aligned = depth.next_multiple_of(8);
            let input = usize::from(aligned != depth) * cells * aligned;
            let panel = usize::from(depth * filters > 24 * KB) * 16 * KB;
            (input + aligned.max(16) * filters + 8 * filters).max(panel) + 24 * aligned
        } else {
            let aligned = depth.next_multiple_of(16);
            let input = match patch < 16 {
                true => padded * aligned,
                false => usize::from(padded > input.cells()) * padded * depth,
            };
            let copies = input + filter.cells() * aligned * filters + patch.next_multiple_of(16);
            // The P4 stages 16 patches, and so does the S3 for a deep 3x3 filter, beside a panel.
            let has_panel = [filter.height, filter.width] == [3, 3]
                && depth == aligned
                && filters.min(cells) >= 16;
            let staged = match has_panel {
                true => 40 * patch + 16 * KB,
                false => 17 * patch.min(2304),
            };
            copies.max(staged) + 4 * filters
        };
        // Groups are run one at a time, on slices of the input and the output.
        let groups = (depth / filter.channels).max(1);
        let slices = (input.cells() * depth + cells * filters) / groups + SLACK;
        band.max(copies + if groups > 1 { slices } else { 0 })
    }

    fn depthwise_in_esp_nn(&self) -> usize {
        let Self { input, filter, .. } = self;
        let (channels, cells) = (input.channels, self.output.cells());
        let (aligned, taps) = (channels.next_multiple_of(16), filter.cells());
        let (is_3x3, is_plain) = (
            [filter.height, filter.width] == [3, 3],
            channels == self.output.channels,
        );
        // The S3 pads the input in 8 bits, or widens it to 16, with its channels aligned.
        let padded = self.padded_cells(self.strides.map(|stride| stride + 1));
        let s3 = if is_plain && is_3x3 && channels == aligned {
            (taps + self.padded_cells(self.strides.map(|stride| stride - 1))) * channels
        } else if is_plain && is_3x3 && channels.is_multiple_of(8) && channels > 8 {
            (taps + padded + cells + 12).max(2 * (taps + input.cells())) * aligned
        } else if is_plain {
            let aligned = channels.next_multiple_of(8);
            let output = if aligned == channels { 0 } else { cells };
            (2 * (taps + input.cells()) + output + 12) * aligned
        } else {
            2 * (taps * self.output.channels + input.cells() * channels)
        };
        // The P4 pads a band of 16 channels, and the ESP32 widens 16 rows of some channels.
        let row = (self.output.width + 1) * self.strides[1] + filter.width;
        let slab = (16 * padded).min((16 * KB).max(16 * row * filter.height));
        let edges = 16 * (15 * self.strides[0] + 3) * 3;
        let p4 = 18 * aligned + 2 * KB + slab.max(edges) + 16 * taps;
        let planes = (32 * row * channels + 4 * cells).min(16 * KB);
        s3.max(usize::from(is_plain && channels >= 8) * p4)
            .max(usize::from(is_3x3) * planes)
    }

    /// With Helium, four patches of a block of 124 channels; otherwise one of all, in 16 bits.
    fn depthwise_in_cmsis_nn(&self) -> usize {
        4 * self.filter.cells() * self.output.channels.max(124)
    }

    /// A few rows of sums in int32, or the filter reversed and patches for a plain convolution.
    fn transposed_in_cmsis_nn(&self) -> usize {
        let Self { input, filter, .. } = self;
        let [down, across] = self.strides;
        let row = (input.width - 1) * across + filter.width.max(down);
        let sums = 4 * row * self.output.channels * filter.height.max(down);
        let reversed = self.patch() * self.output.channels + 4 * self.patch().next_multiple_of(16);
        sums.max(reversed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::tflite::format::Tensor;

    /// With ESP-NN, for an int8 operator on an input, a filter and an output of these shapes.
    fn scratch(kind: Builtin, shapes: [[usize; 4]; 3]) -> usize {
        let mut model = Model::default();
        let [x, filter, y] = shapes.map(|shape| model.add(Tensor::new("", Type::INT8, &shape)));
        let operator = Operator::new(kind, &[x, filter], y, "");
        scratch_bytes(&model, &operator, true)
    }

    #[test]
    fn the_bound_is_just_above_what_the_hungriest_kernel_asks_for() {
        use Builtin::{Conv2D, DepthwiseConv2D};
        for (kind, shapes, asked) in [
            // The S3 in 2023: the padded input, the filter with 16 channels, and a sum for each.
            (
                Conv2D,
                [[1, 49, 40, 3], [32, 5, 5, 3], [1, 49, 40, 32]],
                53 * 44 * 3 + 25 * 16 * 32 + 4 * 32 + 32,
            ),
            // The S3 in 2026: 16 patches and a panel.
            (
                Conv2D,
                [[1, 8, 8, 16], [16, 3, 3, 16], [1, 8, 8, 16]],
                (16 + 24) * 144 + 16 * KB + 96,
            ),
            // The S3: the filter and the input in 16 bits.
            (
                DepthwiseConv2D,
                [[1, 49, 40, 8], [1, 3, 1, 32], [1, 49, 40, 32]],
                2 * (96 + 49 * 40 * 8) + 32,
            ),
            // Helium: four patches of 124 channels.
            (
                DepthwiseConv2D,
                [[1, 5, 5, 4], [1, 5, 5, 4], [1, 1, 1, 4]],
                4 * 25 * 124,
            ),
        ] {
            let bound = scratch(kind, shapes);
            assert!((asked..asked + KB).contains(&bound), "{shapes:?}: {bound}");
        }
    }
}
