//! Turns runs into ratios, comparing like with like.

use crate::run::Figure;

/// A cache line takes longer than this to cross between CPUs that share no cache.
const FAR_NANOS: f64 = 110.0;

/// How far apart the two CPUs are. The host of a virtual machine changes that as it likes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placement {
    Near,
    Far,
}

impl Placement {
    pub(crate) const BOTH: [Self; 2] = [Self::Near, Self::Far];

    fn held_for(self, sample: &Sample) -> bool {
        sample.crossing_nanos.iter().all(|&nanos| (nanos > FAR_NANOS) == (self == Self::Far))
    }
}

/// One run, and the cache-line probes before and after it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub(crate) figure: Figure,
    pub(crate) crossing_nanos: [f64; 2],
}

/// The median of some numbers, and the quartiles around it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Spread {
    pub(crate) low: f64,
    pub(crate) median: f64,
    pub(crate) high: f64,
}

impl Spread {
    pub(crate) fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)? as f64;
        let at = |fraction: f64| {
            let place = fraction * last;
            let (below, above) = (values[place.floor() as usize], values[place.ceil() as usize]);
            below + (above - below) * place.fract()
        };
        Some(Self { low: at(0.25), median: at(0.5), high: at(0.75) })
    }
}

/// A subject against one rival.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Comparison {
    pub(crate) subject: Figure,
    pub(crate) rival: Figure,
    /// How many times better the subject is.
    pub(crate) lead: Spread,
    pub(crate) pairs: usize,
}

fn median_figure<'a>(samples: impl Iterator<Item = &'a Sample> + Clone) -> Option<Figure> {
    let value = Spread::of(samples.clone().map(|sample| sample.figure.value))?.median;
    let p99 = Spread::of(samples.filter_map(|sample| sample.figure.p99));
    Some(Figure { value, p99: p99.map(|spread| spread.median) })
}

/// Compares runs round by round, in the rounds when both had this placement.
pub(crate) fn compare(
    [subject, rival]: [&[Sample]; 2],
    placement: Placement,
    more_is_better: bool,
) -> Option<Comparison> {
    let mut pairs: Vec<_> = subject.iter().zip(rival).collect();
    pairs.retain(|(a, b)| placement.held_for(a) && placement.held_for(b));
    let ratios = pairs.iter().map(|(a, b)| a.figure.value / b.figure.value);
    Some(Comparison {
        subject: median_figure(pairs.iter().map(|pair| pair.0))?,
        rival: median_figure(pairs.iter().map(|pair| pair.1))?,
        lead: Spread::of(ratios.map(|ratio| if more_is_better { ratio } else { ratio.recip() }))?,
        pairs: pairs.len(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(value: f64, before: f64, after: f64) -> Sample {
        Sample { figure: Figure { value, p99: None }, crossing_nanos: [before, after] }
    }

    #[test]
    fn a_round_in_which_the_cpus_moved_is_left_out() {
        let subject = [sample(1.0, 50.0, 52.0), sample(1.0, 50.0, 50.0), sample(3.0, 240.0, 230.0)];
        let rival = [sample(2.0, 52.0, 55.0), sample(9.0, 50.0, 240.0), sample(4.0, 230.0, 250.0)];
        let [near, far] = Placement::BOTH.map(|it| compare([&subject, &rival], it, true).unwrap());
        assert_eq!(
            [(near.pairs, near.lead.median), (far.pairs, far.lead.median)],
            [(1, 0.5), (1, 0.75)]
        );
        assert!(compare([&subject[1..2], &rival[1..2]], Placement::Near, true).is_none());
    }

    #[test]
    fn quartiles_ignore_one_outlier() {
        let spread = Spread::of([5.0, 1.0, 900.0, 2.0, 3.0]);
        assert_eq!(spread, Some(Spread { low: 2.0, median: 3.0, high: 5.0 }));
        assert_eq!(Spread::of([]), None);
    }
}
