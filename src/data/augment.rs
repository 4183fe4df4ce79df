//! Random flips, shifts and crops of a sample's first input.

use crate::config::Properties;

/// Each pair is `[rows, columns]`.
#[derive(Clone, Debug)]
pub struct Augmentation {
    flip: [bool; 2],
    shift: [usize; 2],
    least_crop: f32,
}

/// The two positions that an output position blends, and the weight of the second.
pub type Tap = (usize, usize, f32);

impl Augmentation {
    /// `None` if the section asks for none.
    pub fn of_keys(keys: &Properties) -> Option<Self> {
        let flip = match keys.get("flip") {
            Some("horizontal") => [false, true],
            Some("vertical") => [true, false],
            Some("both") => [true; 2],
            _ => [false; 2],
        };
        let shift = match keys.get::<Vec<usize>>("shift")[..] {
            [both] => [both; 2],
            [rows, columns] => [rows, columns],
            _ => [0; 2],
        };
        let least_crop = keys.get::<Option<f32>>("crop").unwrap_or(1.0);
        let changes = flip != [false; 2] || shift != [0; 2] || least_crop < 1.0;
        changes.then_some(Self {
            flip,
            shift,
            least_crop,
        })
    }

    /// What moves in from outside repeats the edge, which suits any background.
    pub fn apply(
        &self,
        seed: u64,
        shape: [usize; 3],
        from: &[f32],
        to: &mut [f32],
        taps: &mut Vec<Tap>,
    ) {
        let [_, height, width] = shape;
        let mut random = fastrand::Rng::with_seed(seed);
        let zoom = 1.0 - random.f32() * (1.0 - self.least_crop);
        taps.clear();
        for (axis, side) in [height, width].into_iter().enumerate() {
            let flipped = self.flip[axis] && random.bool();
            let most = self.shift[axis] as i64;
            let margin = f64::from(1.0 - zoom) * side as f64;
            let origin = random.i64(-most..=most) as f64 + random.f64() * margin;
            taps.extend((0..side).map(|index| {
                let index = if flipped { side - 1 - index } else { index };
                let position = origin + (index as f64 + 0.5) * f64::from(zoom) - 0.5;
                let position = position.clamp(0.0, (side - 1) as f64);
                let low = position as usize;
                (low, (low + 1).min(side - 1), (position - low as f64) as f32)
            }));
        }
        let (rows, columns) = taps.split_at(height);
        let planes = from
            .chunks(height * width)
            .zip(to.chunks_mut(height * width));
        for (plane, out) in planes {
            for (&(above, below, down), out) in rows.iter().zip(out.chunks_mut(width)) {
                let [above, below] = [above, below].map(|row| &plane[row * width..][..width]);
                for (&(left, right, across), out) in columns.iter().zip(out) {
                    let blend = |row: &[f32]| row[left] + across * (row[right] - row[left]);
                    *out = match zoom < 1.0 {
                        true => blend(above) + down * (blend(below) - blend(above)),
                        false => above[left],
                    };
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::Augmentation;

    fn results(augmentation: Augmentation) -> Vec<[f32; 4]> {
        let apply = |seed| {
            let mut to = [0.0; 4];
            augmentation.apply(
                seed,
                [1, 1, 4],
                &[1.0, 2.0, 3.0, 4.0],
                &mut to,
                &mut Vec::new(),
            );
            to
        };
        (0..200).map(apply).collect()
    }

    #[test]
    fn flips_and_shifts_give_every_variant_and_no_other() {
        let augmentation = Augmentation {
            flip: [false, true],
            shift: [1, 1],
            least_crop: 1.0,
        };
        let digits = |row: [f32; 4]| row.iter().fold(0, |all, &digit| all * 10 + digit as u32);
        let seen: BTreeSet<_> = results(augmentation).into_iter().map(digits).collect();
        assert_eq!(seen, [1123, 1234, 2344, 3211, 4321, 4432].into());
    }

    #[test]
    fn a_crop_keeps_at_least_its_share() {
        let augmentation = Augmentation {
            flip: [false; 2],
            shift: [0; 2],
            least_crop: 0.5,
        };
        let steps: Vec<_> = results(augmentation)
            .iter()
            .map(|row| row[2] - row[1])
            .collect();
        assert!(steps.iter().all(|step| (0.499..=1.001).contains(step)));
        assert!(steps.iter().any(|&step| step < 0.55) && steps.iter().any(|&step| step > 0.95));
    }
}
