//! Slurm's small formats: host lists, times, sizes and array ranges.

use std::collections::BTreeMap;
use std::time::Duration;

const MAX_HOSTS: usize = 1 << 20;

/// Splits at the commas that are outside brackets.
fn top_level(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |c| {
        inside = (inside || c == '[' || c == '(') && c != ']' && c != ')';
        c == ',' && !inside
    })
}

/// Expands `n[01-03,7],rack[1-2]n[1-2]`. `None` if it is malformed or absurdly long.
pub fn hosts(list: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    for mut item in top_level(list).filter(|item| !["", "(null)"].contains(item)) {
        let mut names = vec![String::new()];
        while let Some((stem, rest)) = item.split_once('[') {
            let (ranges, rest) = rest.split_once(']')?;
            let numbers = numbers(ranges, (MAX_HOSTS - all.len()) / names.len())?;
            let join = |name: &String| {
                numbers.iter().map(|n| format!("{name}{stem}{n}")).collect::<Vec<_>>()
            };
            names = names.iter().flat_map(join).collect();
            item = rest;
        }
        all.extend(names.into_iter().map(|name| name + item));
        if all.len() >= MAX_HOSTS {
            return None;
        }
    }
    Some(all)
}

fn numbers(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last): (_, usize, usize) =
            (first.len(), first.parse().ok()?, last.parse().ok()?);
        if last.checked_sub(first)? >= most - all.len() || width > 20 {
            return None;
        }
        all.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(all)
}

/// Reads `[days-][hours:]minutes:seconds`. Words such as `UNLIMITED` and `NOT_SET` give `None`.
pub fn time(text: &str) -> Option<Duration> {
    if text == "INVALID" {
        // What is left of a job that has overrun its limit.
        return Some(Duration::ZERO);
    }
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let mut seconds = u64::from(days.parse::<u32>().ok()?) * 86_400;
    for (part, scale) in clock.rsplit(':').zip([1, 60, 3600]) {
        seconds += u64::from(part.parse::<u32>().ok()?) * scale;
    }
    Some(Duration::from_secs(seconds))
}

/// Reads `500M` or `1.50G` as mebibytes.
pub fn mebibytes(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let scale = match &text[number.len()..] {
        "K" => 1.0 / 1024.0,
        "" | "M" => 1.0,
        "G" => 1024.0,
        "T" => 1024.0 * 1024.0,
        "P" => 1024.0 * 1024.0 * 1024.0,
        _ => return None,
    };
    Some((number.parse::<f64>().ok()? * scale) as u64)
}

/// Reads `gpu:a100:2(S:0-1),gpu:1`. What has a type counts with it and without: `gpu:a100`, `gpu`.
pub fn gres(list: &str) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::<String, u64>::new();
    for item in top_level(list).filter_map(|item| item.split('(').next()) {
        let Some((typed, count)) = item.rsplit_once(':') else { continue };
        for name in [typed].into_iter().chain(typed.split_once(':').map(|(name, _)| name)) {
            let sum = counts.entry(name.to_owned()).or_default();
            *sum = sum.saturating_add(count.parse().unwrap_or(0));
        }
    }
    counts
}

/// The type and the number of GPUs in a job's `gres:gpu:v100:2`, `gres/gpu=2` or `N/A`. `None` if
/// it asks for anything else.
pub fn gpus_asked(gres: &str) -> Option<(&str, u32)> {
    if gres == "N/A" {
        return Some(("", 0));
    }
    let words = Vec::from_iter(
        gres.trim_start_matches("gres:").trim_start_matches("gres/").split([':', '=']),
    );
    match words[..] {
        _ if gres.contains(',') => None,
        ["gpu"] => Some(("", 1)),
        ["gpu", word] => Some(word.parse().map_or((word, 1), |count| ("", count))),
        ["gpu", kind, count] => Some((kind, count.parse().ok()?)),
        _ => None,
    }
}

/// What `sbatch --parsable` printed. Some sites print a banner first.
pub fn submitted_id(output: &str) -> Option<u32> {
    let id = |line: &str| {
        let line = line.trim().trim_start_matches("Submitted batch job ");
        line.split(';').next()?.parse().ok()
    };
    output.lines().rev().find_map(id)
}

/// Whether a site's own rule speaks of memory. Slurm's words for too much do not count.
pub fn refuses_memory(error: &str) -> bool {
    let words = error.to_lowercase();
    let is_slurms =
        ["can not be satisfied", "qos", "cannot allocate"].iter().any(|it| words.contains(it));
    words.contains("--mem") || (words.contains("memory") && !is_slurms)
}

/// The value of `key` in a line of `Key=value` fields.
pub fn value<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split(' ').find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
}

pub fn list(names: &str) -> Vec<String> {
    names.split(',').filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

/// How many tasks `1-5,9-20:2%4` has, and how many of them may run at once.
pub fn array(tasks: &str) -> Option<(u32, u32)> {
    let (ranges, throttle) =
        tasks.split_once('%').map_or((tasks, None), |(r, t)| (r, t.parse().ok()));
    let mut count = 0u32;
    for range in ranges.split(',') {
        let (bounds, step) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = bounds.split_once('-').unwrap_or((bounds, bounds));
        let span = last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)?;
        count = count.saturating_add(span.checked_div(step.parse().ok()?)?).saturating_add(1);
    }
    Some((count, throttle.filter(|&most| most > 0).unwrap_or(count).min(count)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_lists_expand() {
        assert_eq!(hosts("n[09-10,7],login").unwrap(), ["n09", "n10", "n7", "login"]);
        assert_eq!(hosts("r[1-2]n[1-2]x").unwrap(), ["r1n1x", "r1n2x", "r2n1x", "r2n2x"]);
        assert_eq!(hosts("(null)"), Some(Vec::new()));
        for bad in ["n[1-", "n[3-1]", "n[1-99999999999]", "n[1-9999]m[1-9999]"] {
            assert_eq!(hosts(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_jobs_id_is_the_last_line() {
        let outputs = ["17\n", "--> Verifying quota; 3 left...OK\n\n17;big\n", "Welcome\n"];
        assert_eq!(outputs.map(submitted_id), [Some(17), Some(17), None]);
    }

    #[test]
    fn times_sizes_and_counts() {
        assert_eq!(time("2-03:04:05"), Some(Duration::from_secs(183_845)));
        assert_eq!((time("5:00"), time("UNLIMITED")), (Some(Duration::from_secs(300)), None));
        assert_eq!((mebibytes("1.50G"), mebibytes("0")), (Some(1536), Some(0)));
        let counts = gres("gpu:a100:2(IDX:0,3),gpu:1,mps:100");
        assert_eq!((counts["gpu"], counts["gpu:a100"], gres("(null)").len()), (3, 2, 0));
        assert_eq!(
            ["gres:gpu:v100:2", "gres/gpu=2", "gres/gpu:v100", "gres/gpu:1,gres/nic:1"]
                .map(gpus_asked),
            [Some(("v100", 2)), Some(("", 2)), Some(("v100", 1)), None]
        );
        assert_eq!(
            (array("1-5,9-20:2%4"), array("3"), array("N/A")),
            (Some((11, 4)), Some((1, 1)), None)
        );
    }
}
