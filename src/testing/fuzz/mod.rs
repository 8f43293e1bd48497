//! The fuzz targets. `tests/fuzz` runs them under libFuzzer, and the tests here run them
//! on seeded changes to their samples.

#[cfg(feature = "internals")]
pub mod benches;
pub(super) mod disk;
pub(super) mod in_memory;
mod placed;
mod posted;
mod produced;
mod requests;
pub(super) mod stored;

pub use placed::PLACED;
pub use posted::POSTED;
pub use produced::{BATCH, MARKERS, RULES, TIMES};
#[cfg(feature = "internals")]
pub use requests::request;
pub use stored::{CHECKPOINT, ENVELOPE, FRAMES};

pub struct Target {
    /// Says whether the input was accepted. Panics if it was, and was not then treated as it should be.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that are accepted.
    pub samples: fn() -> Vec<Vec<u8>>,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sample passes, and some of its changed copies do and some do not.
    fn exercise(target: Target, rounds: usize) {
        let (mut rng, samples, mut accepted) = (fastrand::Rng::with_seed(6), (target.samples)(), 0);
        for sample in &samples {
            assert!((target.run)(sample), "{}", sample.escape_ascii());
        }
        for sample in samples.iter().cycle().take(rounds) {
            let mut input = sample.clone();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..input.len());
                match rng.u8(..8) {
                    0 => input.truncate(at + 1),
                    1 => drop(input.splice(at..at, [0xff; 8])),
                    2 => input[at] = [0, 0x7f, 0x80, 0xff][rng.usize(..4)],
                    3 => input[at] = sample[rng.usize(..sample.len())],
                    _ => input[at] ^= 1 << rng.u8(..8),
                }
            }
            accepted += usize::from((target.run)(&input));
        }
        assert!((1..rounds).contains(&accepted), "{accepted} were accepted");
    }

    #[test]
    fn a_changed_batch_is_refused_or_stored_as_it_was_sent() {
        exercise(BATCH, 3000);
    }

    #[test]
    fn a_changed_marker_is_refused_or_ends_only_what_it_spans() {
        exercise(MARKERS, 3000);
    }

    #[test]
    fn a_changed_rule_is_refused_or_keeps_what_it_says() {
        exercise(RULES, 3000);
    }

    #[test]
    fn a_changed_time_to_live_is_refused_or_reads_back() {
        exercise(TIMES, 3000);
    }

    #[test]
    fn a_changed_http_request_is_refused_or_reads_back() {
        exercise(POSTED, 3000);
    }

    #[test]
    fn a_changed_placement_is_refused_or_stays_in_its_offsets() {
        exercise(PLACED, 3000);
    }

    #[test]
    fn changed_frames_are_refused_or_served() {
        exercise(FRAMES, 2000);
    }

    #[test]
    fn a_changed_checkpoint_is_refused_or_served() {
        exercise(CHECKPOINT, 2000);
    }

    #[test]
    fn a_changed_envelope_is_refused_or_can_be_sent_on() {
        exercise(ENVELOPE, 3000);
    }
}
