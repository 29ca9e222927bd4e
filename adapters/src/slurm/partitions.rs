//! Reads `scontrol show partition`.

/// Those whose jobs give way to a higher tier, and those that are not billed.
pub fn cheap(output: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(output);
    let value = |line: &'_ str, key: &str| -> Option<String> {
        line.split(' ').find_map(|item| Some(item.strip_prefix(key)?.strip_prefix('=')?.to_owned()))
    };
    let tier = |line: &str| value(line, "PriorityTier")?.parse::<u32>().ok();
    let highest = text.lines().filter_map(tier).max();
    let is_cheap = |line: &&str| {
        let gives_way =
            value(line, "PreemptMode").is_some_and(|mode| mode != "OFF") && tier(line) < highest;
        let is_zero = |item: &str| {
            item.rsplit('=')
                .next()
                .is_some_and(|it| it.trim_end_matches(char::is_alphabetic).parse() == Ok(0.0))
        };
        let is_free =
            value(line, "TRESBillingWeights").is_some_and(|all| all.split(',').all(is_zero));
        value(line, "State").as_deref() == Some("UP") && (gives_way || is_free)
    };
    text.lines().filter(is_cheap).filter_map(|line| value(line, "PartitionName")).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_low_tier_is_cheap_only_where_it_is_preempted() {
        let output = "PartitionName=main PriorityTier=2 PreemptMode=CANCEL State=UP\n\
                      PartitionName=low PriorityTier=1 PreemptMode=CANCEL State=UP\n\
                      PartitionName=slow PriorityTier=1 PreemptMode=OFF State=UP\n\
                      PartitionName=free PriorityTier=2 State=UP TRESBillingWeights=CPU=0.0,Mem=0G\n";
        assert_eq!(super::cheap(output.as_bytes()), ["low", "free"]);
    }
}
