//! The durations of `whittle.ttl` and `first/DURATION`.

use std::fmt;

use serde::{Deserialize, Serialize};

const UNITS: [(&str, u64); 5] = [
    ("d", 86_400_000),
    ("h", 3_600_000),
    ("m", 60_000),
    ("s", 1000),
    ("ms", 1),
];
/// About a thousand years, which leaves room to add it to any time.
const LONGEST_MS: u64 = 365_000 * 86_400_000;

/// A time above zero, in milliseconds. This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Period(u64);

impl Period {
    /// Reads `500ms`, `30s`, `15m`, `12h`, `7d`, or a bare number of milliseconds. The error
    /// completes a sentence that starts with the text.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let digits = text.find(|c: char| !c.is_ascii_digit());
        let (number, unit) = text.split_at(digits.unwrap_or(text.len()));
        let scale = match unit.trim_start() {
            "M" => {
                return Err("could be minutes or months; write m for minutes, or days as in 30d");
            }
            "" => Some(&("", 1)),
            unit => UNITS.iter().find(|it| unit.eq_ignore_ascii_case(it.0)),
        };
        let (_, scale) = scale.filter(|_| !number.is_empty()).ok_or(
            "is not a duration; write a whole number and a unit, as in 500ms, 30s, 15m, 12h or 7d",
        )?;
        Self::try_from(number.parse().unwrap_or(u64::MAX).saturating_mul(*scale))
    }

    pub fn as_ms(self) -> i64 {
        self.0 as i64
    }
}

impl TryFrom<u64> for Period {
    type Error = &'static str;

    fn try_from(ms: u64) -> Result<Self, Self::Error> {
        match ms {
            0 => Err("is no time; a duration is above zero"),
            1..=LONGEST_MS => Ok(Self(ms)),
            _ => Err("is longer than 1,000 years"),
        }
    }
}

/// In the largest unit that divides it.
impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = UNITS.iter().find(|it| self.0.is_multiple_of(it.1));
        let (unit, scale) = whole.unwrap_or(&("ms", 1));
        write!(f, "{}{unit}", self.0 / scale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_read_in_any_case_but_a_capital_m() {
        for (text, ms, printed) in [
            ("1500", 1500, "1500ms"),
            ("500MS", 500, "500ms"),
            ("120 s", 120_000, "2m"),
            ("1H", 3_600_000, "1h"),
            ("7d", 604_800_000, "7d"),
        ] {
            let period = Period::parse(text).unwrap();
            assert_eq!((period.as_ms(), period.to_string()), (ms, printed.into()));
        }
        for (text, cause) in [
            ("1M", "minutes or months"),
            ("0s", "above zero"),
            ("999999999999999999999999999999", "1,000 years"),
            ("", "not a duration"),
            ("s", "not a duration"),
            ("-5s", "not a duration"),
            ("1.5h", "not a duration"),
            ("1h30m", "not a duration"),
        ] {
            assert!(Period::parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
