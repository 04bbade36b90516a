//! A weekly maintenance window, such as `Sat,Sun 02:00-06:00` or `Mon-Fri 22:00-04:00`, in UTC.

use std::str::FromStr;

use super::time::Time;

const DAY: i64 = 86_400;
const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The days on which it opens, Monday first.
    days: [bool; 7],
    opens: i64,
    length: i64,
}

impl Window {
    fn openings_around(&self, time: Time) -> impl Iterator<Item = i64> {
        let today = time.0.div_euclid(DAY);
        // Day 0 of the Unix epoch was a Thursday.
        let is_listed = |day: &i64| self.days[(day + 3).rem_euclid(7) as usize];
        (today - 1..=today + 7).filter(is_listed).map(|day| day * DAY + self.opens)
    }

    pub fn contains(&self, time: Time) -> bool {
        self.openings_around(time).any(|opens| (opens..opens + self.length).contains(&time.0))
    }

    pub fn next_opening(&self, time: Time) -> Option<Time> {
        self.openings_around(time).find(|opens| *opens > time.0).map(Time)
    }
}

fn read_days(text: &str) -> Option<[bool; 7]> {
    let index = |name: &str| DAYS.iter().position(|day| day.eq_ignore_ascii_case(name.trim()));
    let mut days = [false; 7];
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (index(first)?, index(last)?);
        (first..=first + (last + 7 - first) % 7).for_each(|day| days[day % 7] = true);
    }
    Some(days)
}

fn read_clock(text: &str) -> Option<i64> {
    let (hour, minute) = text.split_once(':')?;
    let (hour, minute) = (hour.parse::<u8>().ok()?, minute.parse::<u8>().ok().filter(|minute| *minute < 60)?);
    Some(i64::from(hour) * 3600 + i64::from(minute) * 60).filter(|second| *second <= DAY)
}

impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let text = text.trim().trim_end_matches("UTC").trim_end();
            let (days, hours) = text.rsplit_once(' ').unwrap_or(("Mon-Sun", text));
            let (opens, closes) = hours.split_once('-')?;
            let (opens, closes) = (read_clock(opens).filter(|opens| *opens < DAY)?, read_clock(closes)?);
            let length = if closes < opens { closes + DAY - opens } else { closes - opens };
            Some(Self { days: read_days(days)?, opens, length }).filter(|_| length > 0)
        };
        read().ok_or_else(|| "is not a window; write days and UTC times, such as \"Sat,Sun 02:00-06:00\"".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Time {
        text.parse::<jiff::Timestamp>().unwrap().into()
    }

    #[test]
    fn a_window_may_cross_midnight() {
        let window: Window = "Mon-Fri 22:00-04:00".parse().unwrap();
        // The 25th is a Friday.
        assert!(window.contains(at("2026-12-25T22:00:00Z")));
        assert!(window.contains(at("2026-12-26T03:59:59Z")));
        assert!(!window.contains(at("2026-12-26T04:00:00Z")));
        assert!(!window.contains(at("2026-12-26T23:00:00Z")));
        assert_eq!(window.next_opening(at("2026-12-26T05:00:00Z")), Some(at("2026-12-28T22:00:00Z")));
    }

    #[test]
    fn days_are_optional_and_may_wrap() {
        assert!("00:00-24:00".parse::<Window>().unwrap().contains(at("2026-12-23T12:00:00Z")));
        let weekend: Window = "sat-mon 02:00-06:00 UTC".parse().unwrap();
        assert!(weekend.contains(at("2026-12-27T02:00:00Z")));
        assert!(!weekend.contains(at("2026-12-29T02:00:00Z")));
        for text in ["", "Sat", "Caturday 02:00-03:00", "02:00-02:00", "25:00-26:00", "02:00-03:00 CET"] {
            assert!(text.parse::<Window>().is_err(), "{text}");
        }
    }
}
