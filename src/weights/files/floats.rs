//! Moves float tensors between a file's axis order and the store's, a band at a time.

use std::io::{Read, Seek, SeekFrom, Write};

use anyhow::{Result, ensure};
use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ndarray::{ArrayD, ArrayView, ArrayViewD, ArrayViewMut, ArrayViewMutD, Axis, Ix4};

use crate::diagnostic::Opened;
use crate::weights::encoded::{Tile, band_length};
use crate::weights::store::Weight;
use crate::weights::{Encoded, Role, TensorType, Values, WeightSpec};

/// The values that are converted at once.
const CHUNK: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F16,
    Bf16,
    F32,
    F64,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    fn read(self, mut file: &Opened, out: &mut [f32]) -> Result<()> {
        for out in out.chunks_mut(CHUNK) {
            match self {
                Self::F32 => file.read_exact(bytemuck::cast_slice_mut(out))?,
                Self::F16 => read_vec::<f16>(file, out.len())?.convert_to_f32_slice(out),
                Self::Bf16 => read_vec::<bf16>(file, out.len())?.convert_to_f32_slice(out),
                Self::F64 => {
                    let wide = read_vec::<f64>(file, out.len())?;
                    out.iter_mut()
                        .zip(wide)
                        .for_each(|(value, wide)| *value = wide as f32);
                }
            }
        }
        Ok(())
    }
}

/// Where a weight's floats lie in a file. Their axis `i` is axis `axes[i]` of the weight's shape.
pub struct Floats<'a> {
    pub file: &'a Opened<'a>,
    pub offset: u64,
    pub element: Element,
    pub axes: &'a [usize],
}

impl Floats<'_> {
    /// The values in the order of `shape`.
    pub fn read(&self, shape: &[usize]) -> Result<Vec<f32>> {
        let mut values = vec![0.0; shape.iter().product()];
        seek(self.file, self.offset)?;
        if keeps_order(shape, self.axes) {
            self.element.read(self.file, &mut values)?;
            return Ok(values);
        }
        let band = band_length(values.len() / shape[self.axes[0]], TensorType::Fp32);
        let mut view = ArrayViewMut::from_shape(shape, &mut values)?.permuted_axes(self.axes);
        let mut buffer = Vec::new();
        for part in view.axis_chunks_iter_mut(Axis(0), band) {
            buffer.resize(part.len(), 0.0);
            self.element.read(self.file, &mut buffer)?;
            let source = ArrayView::from_shape(part.raw_dim(), &buffer)?;
            copy_band(source, part)?;
        }
        Ok(values)
    }

    /// The values as the store holds them, quantized on the way if `spec` says so.
    pub fn read_values(&self, spec: &WeightSpec) -> Result<Values> {
        let by_rows = keeps_order(&spec.shape, self.axes);
        let by_columns = spec.role == Role::Kernel
            && self
                .axes
                .first()
                .is_some_and(|axis| axis + 1 == spec.shape.len());
        if !spec.is_encoded() || !(by_rows || by_columns) {
            let values = self.read(&spec.shape)?;
            check_finite(&values)?;
            return Ok(Values::from_floats(spec, values));
        }
        let encoded = Encoded::quantize(spec, |visit| {
            seek(self.file, self.offset)?;
            if by_rows {
                self.visit_rows(spec, visit)
            } else {
                self.visit_columns(spec, visit)
            }
        })?;
        Ok(Values::Encoded(encoded))
    }

    fn visit_rows(&self, spec: &WeightSpec, visit: &mut dyn FnMut(Tile)) -> Result<()> {
        let [rows, columns] = spec.matrix_shape();
        let band = band_length(columns, spec.dtype);
        let mut values = Vec::new();
        for start in (0..rows).step_by(band) {
            let rows = start..rows.min(start + band);
            values.resize(rows.len() * columns, 0.0);
            self.element.read(self.file, &mut values)?;
            check_finite(&values)?;
            visit(Tile::new(rows, 0..columns, &values));
        }
        Ok(())
    }

    /// For a file that holds a kernel unit by unit, as PyTorch does.
    fn visit_columns(&self, spec: &WeightSpec, visit: &mut dyn FnMut(Tile)) -> Result<()> {
        let [rows, columns] = spec.matrix_shape();
        let band = band_length(rows, TensorType::Fp32);
        let mut shape = spec.shape.clone();
        for start in (0..columns).step_by(band) {
            let columns = start..columns.min(start + band);
            shape[self.axes[0]] = columns.len();
            let offset = self.offset + (start * rows * self.element.bytes()) as u64;
            let values = Floats { offset, ..*self }.read(&shape)?;
            check_finite(&values)?;
            visit(Tile::new(0..rows, columns, &values));
        }
        Ok(())
    }
}

/// Writes `values`, which are in the order of `spec.shape`, in file order.
pub fn write<T: Pod>(out: &mut dyn Write, spec: &WeightSpec, values: &[T]) -> Result<()> {
    in_file_order(spec, values, |part| {
        Ok(out.write_all(bytemuck::cast_slice(part))?)
    })
}

/// As `write`, rounding to 16 bits.
pub fn write_as_halves(out: &mut dyn Write, spec: &WeightSpec, values: &[f32]) -> Result<()> {
    let mut halves = Vec::new();
    in_file_order(spec, values, |part| {
        halves.resize(part.len(), f16::ZERO);
        halves.convert_from_f32_slice(part);
        ensure!(
            halves.iter().all(|half| half.is_finite()),
            "a value is too large for FP16"
        );
        Ok(out.write_all(bytemuck::cast_slice(&halves))?)
    })
}

fn in_file_order<T: Pod>(
    spec: &WeightSpec,
    values: &[T],
    mut visit: impl FnMut(&[T]) -> Result<()>,
) -> Result<()> {
    if keeps_order(&spec.shape, &spec.file.axes) {
        return values.chunks(4 * CHUNK).try_for_each(visit);
    }
    let view = ArrayView::from_shape(&*spec.shape, values)?.permuted_axes(&*spec.file.axes);
    let band = band_length(view.len() / view.shape()[0], TensorType::Fp32);
    for part in view.axis_chunks_iter(Axis(0), band) {
        let mut ordered = ArrayD::from_elem(part.raw_dim(), T::zeroed());
        copy_band(part, ordered.view_mut())?;
        visit(&ordered.into_raw_vec_and_offset().0)?;
    }
    Ok(())
}

/// Both are in file order. A filter's last axes are short and far apart in the store, so it is
/// copied with the band innermost, and with a fixed rank, whose outer loops cost much less.
fn copy_band<T: Copy>(from: ArrayViewD<T>, mut to: ArrayViewMutD<T>) -> Result<()> {
    if from.ndim() == 4 {
        let band_last = [2, 3, 1, 0];
        let from = from.into_dimensionality::<Ix4>()?.permuted_axes(band_last);
        let mut to = to.into_dimensionality::<Ix4>()?.permuted_axes(band_last);
        to.assign(&from);
    } else {
        to.assign(&from);
    }
    Ok(())
}

/// Whether this transpose moves only axes of size 1.
pub fn keeps_order(shape: &[usize], axes: &[usize]) -> bool {
    axes.iter().filter(|&&axis| shape[axis] > 1).is_sorted()
}

pub fn check_finite(values: &[f32]) -> Result<()> {
    // Not `all`, whose early exit would keep the loop from vectorizing.
    let finite = values
        .iter()
        .fold(true, |finite, value| finite & value.is_finite());
    ensure!(finite, "it holds NaN or infinity");
    Ok(())
}

pub fn seek(mut file: &Opened, offset: u64) -> Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    Ok(())
}

pub fn read_vec<T: Pod>(mut file: &Opened, count: usize) -> Result<Vec<T>> {
    let mut values = bytemuck::zeroed_vec(count);
    file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

impl Weight {
    /// In the order of a file.
    pub fn copy_out(&self, out: &mut [f32]) -> Result<()> {
        write(
            &mut bytemuck::cast_slice_mut::<_, u8>(out),
            &self.spec,
            &self.to_floats(),
        )
    }

    pub fn copy_in(&mut self, values: &[f32]) -> Result<()> {
        let file = &Opened::Memory(bytemuck::cast_slice(values), 0.into());
        self.values = Floats {
            file,
            offset: 0,
            element: Element::F32,
            axes: &self.spec.file.axes,
        }
        .read_values(&self.spec)?;
        self.is_of_base = false;
        if self.spec.role == Role::Statistic {
            self.state.iter_mut().for_each(|youth| youth.fill(0.0));
        }
        Ok(())
    }
}
