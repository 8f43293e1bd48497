//! A place in a partition, as people write it.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::client::{Client, Edge};
use super::units::{has_capital_m, parse_duration};
use crate::model::Offset;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Position {
    Start,
    End,
    At(Offset),
    /// This many offsets before the end.
    Back(i64),
    /// The first record whose timestamp is this or later.
    Time(SystemTime),
    Ago(Duration),
}

impl Position {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        Ok(match (text.to_ascii_lowercase().as_str(), text.parse::<i64>()) {
            ("start" | "beginning" | "earliest", _) => Self::Start,
            ("end" | "latest", _) => Self::End,
            (_, Ok(offset @ 0..)) => Self::At(Offset(offset)),
            (_, Ok(back)) => Self::Back(back.saturating_neg()),
            _ if text.as_bytes().get(4) == Some(&b'-') => Self::Time(parse_time(text).ok_or(
                "write a time with its zone, such as 2026-03-01T09:30:00Z or 2026-03-01T09:30:00+02:00",
            )?),
            _ if has_capital_m(text) => {
                return Err("M could be minutes or months; write min, or days as in 30d".into());
            }
            (lower, _) => {
                let age = parse_duration(lower.trim_start_matches('-').trim_end_matches("ago"));
                Self::Ago(age.map_err(|_| {
                    "write start, end, an offset, -10 for the last ten offsets, \
                     an age such as 2h, or a time such as 2026-03-01T09:30:00Z"
                })?)
            }
        })
    }

    /// Its offset in each partition of a topic, kept between the log's start and `end`.
    pub fn resolve(self, client: &mut Client, topic: &str, end: Edge) -> Result<Vec<Offset>> {
        let starts = client.offsets(topic, Edge::LogStart)?;
        let ends = client.offsets(topic, end)?;
        let mut at_time = |time: Option<SystemTime>| {
            let since_epoch = time.and_then(|it| it.duration_since(SystemTime::UNIX_EPOCH).ok());
            let timestamp = since_epoch.unwrap_or_default().as_millis() as i64;
            let found = client.offsets(topic, Edge::Time(timestamp))?.into_iter();
            let or_end = |it: Offset| if it.0 < 0 { Offset(i64::MAX) } else { it };
            anyhow::Ok(found.map(or_end).collect())
        };
        let wanted: Vec<Offset> = match self {
            Self::Start => starts.clone(),
            Self::End => ends.clone(),
            Self::At(offset) => vec![offset; ends.len()],
            Self::Back(count) => ends.iter().map(|end| *end - count).collect(),
            Self::Time(time) => at_time(Some(time))?,
            Self::Ago(age) => at_time(SystemTime::now().checked_sub(age))?,
        };
        let kept = wanted.into_iter().zip(starts).zip(ends);
        Ok(kept
            .map(|((it, start), end)| it.min(end).max(start))
            .collect())
    }
}

/// RFC 3339, in which the seconds may be left out.
fn parse_time(text: &str) -> Option<SystemTime> {
    let text = text.to_ascii_uppercase();
    let zone_at = text.get(10..)?.rfind(['Z', '+', '-'])? + 10;
    let (local, (sign, zone)) = (text[..zone_at].trim_end(), text[zone_at..].split_at(1));
    let seconds = if local.len() == 16 { ":00" } else { "" };
    let time = humantime::parse_rfc3339_weak(&format!("{local}{seconds}")).ok()?;
    let zone = zone.replace(':', "");
    let minutes = match (sign, zone.len(), zone.parse::<u64>()) {
        ("Z", 0, _) => 0,
        ("+" | "-", 2, Ok(hours)) => 60 * hours,
        ("+" | "-", 4, Ok(both)) => 60 * (both / 100) + both % 100,
        _ => return None,
    };
    match sign {
        "-" => time.checked_add(Duration::from_secs(60 * minutes)),
        _ => time.checked_sub(Duration::from_secs(60 * minutes)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_is_read_as_people_write_it() {
        let noon = Position::Time(SystemTime::UNIX_EPOCH + Duration::from_secs(36 * 3600));
        let two_hours = Position::Ago(Duration::from_secs(7200));
        for (text, position) in [
            ("Earliest", Position::Start),
            ("41", Position::At(Offset(41))),
            ("-10", Position::Back(10)),
            ("2h", two_hours),
            ("-2h", two_hours),
            ("2 hours ago", two_hours),
            ("1970-01-02T12:00:00.000Z", noon),
            ("1970-01-02 17:30 +05:30", noon),
            ("1970-01-02T04:00:00-0800", noon),
        ] {
            assert_eq!(Position::parse(text), Ok(position), "{text}");
        }
        for unclear in [
            "",
            "3M",
            "1970-01-02",
            "1970-01-02T12:00:00",
            "1970-01-0é+1",
        ] {
            assert!(Position::parse(unclear).is_err(), "{unclear}");
        }
    }
}
