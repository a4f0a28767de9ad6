//! Sizes and durations, as people type and read them.

use std::time::Duration;

/// The largest size that a benchmark moves at once.
pub(crate) const MAX_SIZE: usize = 1 << 30;
const MAX_SIZES: usize = 1024;
const MAX_SECONDS: f64 = 86_400.0;

fn bytes_in(unit: &str) -> Option<f64> {
    Some(match &*unit.to_lowercase() {
        "" | "b" | "byte" | "bytes" => 1.0,
        "k" | "ki" | "kib" => 1024.0,
        "m" | "mi" | "mib" => 1024.0 * 1024.0,
        "g" | "gi" | "gib" => 1024.0 * 1024.0 * 1024.0,
        "kb" => 1e3,
        "mb" => 1e6,
        "gb" => 1e9,
        _ => return None,
    })
}

fn seconds_in(unit: &str) -> Option<f64> {
    Some(match &*unit.to_lowercase() {
        "us" | "µs" | "μs" => 1e-6,
        "ms" => 1e-3,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        _ => return None,
    })
}

/// Whether a word starts with a unit, and so continues a number that the shell split from it.
pub(crate) fn starts_with_unit(word: &str) -> bool {
    let unit = word.split(',').flat_map(|item| item.split("..")).next().unwrap_or_default();
    !unit.is_empty() && bytes_in(unit).or(seconds_in(unit)).is_some()
}

fn scaled(text: &str, scale_of: fn(&str) -> Option<f64>) -> Option<f64> {
    let text = text.trim();
    let is_numeral = |c: char| c.is_ascii_digit() || c == '.' || c == '_';
    let (number, unit) = text.split_at(text.find(|c| !is_numeral(c)).unwrap_or(text.len()));
    Some(number.replace('_', "").parse::<f64>().ok()? * scale_of(unit.trim())?)
}

fn size(text: &str) -> Result<usize, String> {
    let text = text.trim();
    if matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]) {
        return Err(format!("`{text}` starts with a zero: commas part sizes, not thousands"));
    }
    match scaled(text, bytes_in) {
        None => Err(format!("`{text}` is not a size such as 8, 64k or 1MiB")),
        Some(bytes) if bytes > MAX_SIZE as f64 => Err(format!("`{text}` is more than 1 GiB")),
        Some(bytes) if (bytes - bytes.round()).abs() > 1e-6 => {
            Err(format!("`{text}` is not a whole number of bytes"))
        }
        Some(bytes) => Ok(bytes.round() as usize),
    }
}

/// Reads a list such as `8,64KiB`. In it, `4k..1M` doubles from one size to the other.
pub(crate) fn sizes(text: &str) -> Result<Vec<usize>, String> {
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let (first, last) = item.split_once("..").unwrap_or((item, item));
        let (first, last) = (size(first)?, size(last)?);
        if first > last {
            return Err(format!("`{item}` must go from the smaller size to the larger"));
        }
        let double = |&size: &usize| (size < last).then(|| (2 * size).clamp(1, last));
        sizes.extend(std::iter::successors(Some(first), double));
    }
    if sizes.len() > MAX_SIZES {
        return Err(format!("it makes more than {MAX_SIZES} sizes"));
    }
    Ok(sizes)
}

/// Reads a time such as `1.5s` or `200 ms`. A bare number is in seconds.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    match scaled(text, seconds_in) {
        None => Err(format!("`{text}` is not a time such as 2, 1.5s or 200ms")),
        Some(seconds) if seconds <= 0.0 || seconds > MAX_SECONDS => {
            Err(format!("`{text}` must be more than zero and at most a day"))
        }
        Some(seconds) => Ok(Duration::from_secs_f64(seconds)),
    }
}

/// A size in the largest binary unit that divides it.
pub(crate) fn size_text(size: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|&(shift, _)| size != 0 && size.trailing_zeros() >= shift);
    let (shift, name) = unit.unwrap_or((0, "B"));
    format!("{} {name}", size >> shift)
}

/// A number to three significant digits.
pub(crate) fn number_text(value: f64) -> String {
    let decimals = if value > 0.0 { 2.0 - value.log10().floor() } else { 0.0 };
    format!("{value:.*}", decimals.clamp(0.0, 9.0) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let text = "0, 8B,64k,64 KiB,1M,1.5kib,2kB,1.1 MB,1_000,1g";
        let bytes = [0, 8, 65_536, 65_536, 1 << 20, 1536, 2000, 1_100_000, 1000, 1 << 30];
        assert_eq!(sizes(text).unwrap(), bytes);
        assert_eq!(sizes("0..4,3k..10k").unwrap(), [0, 1, 2, 4, 3072, 6144, 10_240]);
    }

    #[test]
    fn a_wrong_size_is_quoted() {
        let wrong = ["-1", "1e3", "k", "1.5", "2G", "8..4", "64 kilos", "nan", "1.2.3", "024"];
        for text in wrong {
            assert!(
                sizes(&format!("1,{text}")).unwrap_err().contains(&format!("`{text}`")),
                "{text}"
            );
        }
        assert!(
            sizes("").is_err() && sizes("8,").is_err() && sizes(&["0..1G"; 40].join(",")).is_err()
        );
    }

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, millis) in [("2", 2000), ("1.5s", 1500), ("200 MS", 200), (".5min", 30_000)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)));
        }
        assert!(["0", "-1", "inf", "soon", "", "25h"].iter().all(|text| duration(text).is_err()));
    }

    #[test]
    fn texts_are_short() {
        assert_eq!([0, 1000, 65_536, 3 << 20].map(size_text), ["0 B", "1000 B", "64 KiB", "3 MiB"]);
        assert_eq!([0.0, 0.09123, 12.34, 1234.5].map(number_text), ["0", "0.0912", "12.3", "1234"]);
    }
}
