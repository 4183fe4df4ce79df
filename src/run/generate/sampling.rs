//! Picks a token by its logit.

use crate::run::measure::largest;

/// The likeliest at a temperature of 0. Otherwise `draw`, from 0 to 1, picks among the likeliest tokens that
/// together have the probability `top_p`.
pub fn pick(logits: &[f32], temperature: f64, top_p: f64, draw: f64) -> usize {
    let best = largest(logits);
    if temperature == 0.0 {
        return best;
    }
    let weight = |logit: &f32| (f64::from(logit - logits[best]) / temperature).exp();
    let mut weights = Vec::from_iter(logits.iter().map(weight).enumerate());
    let total = |weights: &[(usize, f64)]| weights.iter().map(|it| it.1).sum::<f64>();
    let reaching = |weights: &[(usize, f64)], mut mass: f64| {
        weights.iter().position(|(_, weight)| {
            mass -= weight;
            mass < 0.0
        })
    };
    if top_p < 1.0 {
        weights.sort_by(|a, b| b.1.total_cmp(&a.1));
        let last = reaching(&weights, top_p * total(&weights));
        weights.truncate(last.map_or(usize::MAX, |it| it + 1));
    }
    reaching(&weights, draw * total(&weights)).map_or(best, |place| weights[place].0)
}

#[cfg(test)]
mod tests {
    use super::pick;

    #[test]
    fn tokens_come_as_often_as_their_probability() {
        let logits = [0.2f32, 0.5, 0.3].map(f32::ln);
        let shares = |temperature, top_p| {
            let mut counts = [0; 3];
            (0..100).for_each(|draw| {
                counts[pick(&logits, temperature, top_p, (f64::from(draw) + 0.4) / 100.0)] += 1
            });
            counts
        };
        assert_eq!(shares(0.0, 1.0), [0, 100, 0]);
        assert_eq!(shares(1.0, 1.0), [20, 50, 30]);
        assert_eq!(shares(0.5, 1.0), [11, 65, 24]);
        assert_eq!(shares(1.0, 0.7), [0, 63, 37]);
    }
}
