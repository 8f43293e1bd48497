//! Sizes and durations as people write them.

use std::time::Duration;

/// Reads `512MiB`, `1.5 GB`, `4g` or `1_000_000`. A bare letter is binary, as it is to the JVM
/// and to systemd.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let advice = || "write a size such as 512MiB, 1.5GiB or 200MB".to_owned();
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, unit) = text.split_at(digits.unwrap_or(text.len()));
    let mut unit = unit.trim_start().chars();
    let scale: u128 = match unit.next() {
        None => 1,
        Some('b') if unit.as_str().is_empty() => 1,
        Some(prefix) => {
            let power = 1 + "kmgtp".find(prefix).ok_or_else(advice)? as u32;
            match unit.as_str() {
                "" | "i" | "ib" => 1024u128.pow(power),
                "b" => 1000u128.pow(power),
                _ => return Err(advice()),
            }
        }
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    // In `1.000` the point may group thousands.
    if fraction.len() > 9 || (scale == 1 && !fraction.is_empty()) {
        return Err(advice());
    }
    let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| advice())?;
    let bytes = u128::from(digits) * scale / 10u128.pow(fraction.len() as u32);
    u64::try_from(bytes).map_err(|_| "that size is too large".to_owned())
}

pub fn format_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{} {unit}", number.trim_end_matches(".0"))
}

/// Reads `30s`, `10 minutes` or `1h30m`. A bare number could mean seconds or milliseconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // `10M` would be ten months to the parser, which is far too long for a timeout.
    humantime::parse_duration(&text.trim().to_ascii_lowercase())
        .map_err(|_| "write a duration with its unit, such as 500ms, 30s, 1h30m or 7d".to_owned())
}

/// Whether a duration has the unit `M`, which some write for minutes and some for months.
pub fn has_capital_m(text: &str) -> bool {
    let mut units = text.split(|it: char| !it.is_alphabetic());
    units.any(|unit| unit == "M")
}

/// Kafka's topic configs take bare numbers. This gives one for a time or a size that has a unit.
pub fn plain_config(name: &str, value: &str) -> Result<String, String> {
    Ok(match name.rsplit_once('.') {
        _ if value.parse::<i64>().is_ok() => value.to_owned(),
        Some((_, "ms")) if has_capital_m(value) => {
            return Err("M could be minutes or months; write min, or days as in 30d".into());
        }
        Some((_, "ms")) => parse_duration(value)?.as_millis().to_string(),
        Some((_, "bytes")) => parse_size(value)?.to_string(),
        _ => value.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("512MiB", 512 << 20),
            (" 1.5 GiB", 3 << 29),
            ("4g", 4 << 30),
            ("2Gi", 2 << 30),
            ("200MB", 200_000_000),
            ("1_048_576", 1 << 20),
            ("10 B", 10),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for bad in [
            "",
            "MiB",
            "-1",
            "1,5GiB",
            "1.000",
            "1.2.3G",
            "5 bits",
            "99999999P",
            "1é",
        ] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
        assert_eq!(
            [0, 1536, 8 << 20].map(format_size),
            ["0 B", "1.5 KiB", "8 MiB"]
        );
    }

    #[test]
    fn a_duration_needs_its_unit() {
        for (text, seconds) in [("1h30m", 5400), ("10 minutes", 600), ("10M", 600), ("0", 0)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)));
        }
        assert!(parse_duration("30").is_err());
    }
}
