//! Groups rates into speed classes. A class is used only where no faster one reaches the peer.

/// A class has the rates from its highest one down to this fraction of it.
const MAX_RATE_RATIO: u32 = 2;

pub struct SpeedClasses {
    /// Of each class, fastest first.
    min_rates_mbps: Vec<u32>,
}

impl SpeedClasses {
    pub fn new(rates_mbps: impl Iterator<Item = u32> + Clone) -> Self {
        let find_min_rate = |limit| {
            let max_rate = rates_mbps.clone().filter(|&rate| rate < limit).max()?;
            Some(max_rate / MAX_RATE_RATIO)
        };
        let min_rates = std::iter::successors(find_min_rate(u32::MAX), |&limit| find_min_rate(limit));
        Self { min_rates_mbps: min_rates.collect() }
    }

    /// 0 is the fastest. An unknown rate is in that class, since it is probably newer than this library.
    pub fn classify(&self, rate_mbps: Option<u32>) -> u8 {
        rate_mbps.map_or(0, |rate| self.min_rates_mbps.partition_point(|&min_rate| min_rate > rate) as u8)
    }
}

#[test]
fn a_class_reaches_down_to_half_of_its_highest_rate() {
    let rates = [10_000, 200_000, 25_000, 100_000, 56_000, 40_000, 0];
    let classes = SpeedClasses::new(rates.into_iter());
    assert_eq!(rates.map(|rate| classes.classify(Some(rate))), [3, 0, 2, 0, 1, 1, 4]);
    assert_eq!(classes.classify(None), 0);
}
