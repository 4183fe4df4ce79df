//! Nearest and linear resizing: as our own op where that takes the same pixels, and else as gathers.

use anyhow::{Result, bail, ensure};

use super::indexing::picked;
use super::windows::on_image;
use super::{Call, Rules, one};
use crate::ir::{Id, Resize};

pub const RULES: Rules = &[("Resize", |c| one(resize(c)?))];

/// The two places that a new one blends, and the weight of the second.
type Tap = (usize, usize, f32);

fn resize(c: &mut Call) -> Result<Id> {
    ensure!(c.opset > 10, "it needs opset 11 or later");
    let _ =
        ["cubic_coeff_a", "extrapolation_value", "exclude_outside"].map(|name| c.attribute(name));
    c.only("antialias", 0)?;
    c.choice("keep_aspect_ratio_policy", &["stretch"])?;
    let (mut x, shape) = c.shaped(0)?;
    let axes = c
        .axes(usize::MAX, shape.len())?
        .unwrap_or_else(|| (0..shape.len()).collect());
    let (scales, sizes) = (
        c.known(2)?.unwrap_or_default(),
        c.sizes("", 3)?.unwrap_or_default(),
    );
    let is_linear = c.choice("mode", &["nearest", "linear"])? == "linear";
    let mut taps = Vec::from_iter(shape.iter().map(|_| None));
    for (index, &axis) in axes.iter().enumerate() {
        let size = shape[axis] as f64;
        let (scale, count) = match (scales.get(index), sizes.get(index)) {
            (Some(&scale), None) => (f64::from(scale), (shape[axis] as f32 * scale) as usize),
            (None, Some(&count)) => (count as f64 / size, count),
            _ => bail!("it needs either a scale or a size for each axis"),
        };
        let own = taps_of(c, is_linear, [shape[axis], count], scale)?;
        taps[axis] = (scale != 1.0).then_some(own);
    }
    if let [None, None, rows, Some(columns)] = &taps[..] {
        let rows = rows
            .clone()
            .unwrap_or_else(|| (0..shape[2]).map(|it| (it, it, 0.0)).collect());
        let fits = |ours: Resize, taps: &[Tap], size| {
            let place =
                |(low, high, weight): Tap| low as f64 + (high - low) as f64 * f64::from(weight);
            taps.iter().enumerate().all(|(index, &tap)| {
                (place(ours.taps(index, size, taps.len())) - place(tap)).abs() < 1e-5
            })
        };
        let ours =
            [(false, false), (false, true), (true, false)].map(|(align_corners, half_pixel)| {
                Resize {
                    bilinear: is_linear,
                    align_corners,
                    half_pixel,
                }
            });
        if let Some(ours) = ours
            .into_iter()
            .find(|&it| fits(it, &rows, shape[2]) && fits(it, columns, shape[3]))
        {
            return on_image(c, |c, x, _| c.resize(x, ours, [rows.len(), columns.len()]));
        }
    }
    for (axis, taps) in taps
        .iter()
        .enumerate()
        .filter_map(|(axis, it)| Some((axis, it.as_ref()?)))
    {
        let low = picked(c, x, axis, taps.len(), |place| taps[place].0)?;
        if !is_linear {
            x = low;
            continue;
        }
        let high = picked(c, x, axis, taps.len(), |place| taps[place].1)?;
        let weights = c.table(
            &[&[taps.len()], &vec![1; shape.len() - axis - 1][..]].concat(),
            |place| taps[place].2,
        )?;
        let step = c.sub(high, low)?;
        let part = c.mul(step, weights)?;
        x = c.add(low, part)?;
    }
    Ok(x)
}

fn taps_of(
    c: &mut Call,
    is_linear: bool,
    [size, count]: [usize; 2],
    scale: f64,
) -> Result<Vec<Tap>> {
    let mapping = c.choice(
        "coordinate_transformation_mode",
        &[
            "half_pixel",
            "pytorch_half_pixel",
            "align_corners",
            "asymmetric",
        ],
    )?;
    let rounding = c.choice(
        "nearest_mode",
        &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    )?;
    ensure!(
        mapping != "align_corners" || (size as f64 * scale - count as f64).abs() < 1e-3,
        "with `align_corners`, its scales must give whole sizes"
    );
    c.charge(count.saturating_mul(6))?;
    let last = (size - 1) as f64;
    let tap = |index: usize| {
        let place = match mapping {
            "asymmetric" => index as f64 / scale,
            "align_corners" | "pytorch_half_pixel" if count == 1 => 0.0,
            "align_corners" => index as f64 * last / (count - 1) as f64,
            _ => (index as f64 + 0.5) / scale - 0.5,
        };
        // The nudges keep an exact place from being rounded to its neighbour.
        let place = match rounding {
            _ if is_linear => place,
            "floor" => (place + 1e-9).floor(),
            "ceil" => (place - 1e-9).ceil(),
            "round_prefer_ceil" => (place + 0.5 + 1e-9).floor(),
            _ => (place - 0.5 - 1e-9).ceil(),
        };
        let place = place.clamp(0.0, last);
        (
            place as usize,
            (place as usize + 1).min(size - 1),
            place.fract() as f32,
        )
    };
    Ok((0..count).map(tap).collect())
}
