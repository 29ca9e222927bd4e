//! Limits how fast passwords can be tried, for each name and from each address.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

const MOST_SUBJECTS: usize = 100_000;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Subject {
    Name(String),
    Address(IpAddr),
}

impl Subject {
    /// One host often has a whole IPv6 network to choose from.
    pub fn address(address: IpAddr) -> Self {
        Self::Address(match address.to_canonical() {
            IpAddr::V6(host) => Ipv6Addr::from_bits(host.to_bits() >> 64 << 64).into(),
            address => address,
        })
    }

    /// How many tries it has at once, and how long it takes to get one back.
    fn allowance(&self) -> (u32, Duration) {
        match self {
            Self::Name(_) => (5, Duration::from_secs(60)),
            Self::Address(_) => (30, Duration::from_secs(10)),
        }
    }
}

/// When each subject has all its tries back.
#[derive(Debug, Default)]
pub struct Throttle(HashMap<Subject, Duration>);

impl Throttle {
    /// Takes a try from each subject, or says how long to wait.
    pub fn take(&mut self, subjects: &[Subject], now: Duration) -> Result<(), Duration> {
        if self.0.len() >= MOST_SUBJECTS {
            self.0.retain(|_, rested| *rested > now);
        }
        let wait = |subject: &Subject| {
            let (tries, each) = subject.allowance();
            match self.0.get(subject) {
                Some(rested) => rested.saturating_sub(now + each * (tries - 1)),
                None if self.0.len() >= MOST_SUBJECTS => each,
                None => Duration::ZERO,
            }
        };
        if let Some(wait) = subjects.iter().map(wait).max().filter(|wait| !wait.is_zero()) {
            return Err(wait);
        }
        for subject in subjects {
            let rested = self.0.entry(subject.clone()).or_default();
            *rested = now.max(*rested) + subject.allowance().1;
        }
        Ok(())
    }

    /// For a try that was right.
    pub fn give_back(&mut self, subjects: &[Subject]) {
        for subject in subjects {
            if let Some(rested) = self.0.get_mut(subject) {
                *rested = rested.saturating_sub(subject.allowance().1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from(name: &str, address: &str) -> [Subject; 2] {
        [Subject::Name(name.into()), Subject::address(address.parse().unwrap())]
    }

    #[test]
    fn a_name_has_five_tries_from_anywhere_and_then_one_a_minute() {
        let mut throttle = Throttle::default();
        let mut take = |host: u8, second| {
            throttle.take(&from("ada", &format!("192.0.2.{host}")), Duration::from_secs(second))
        };
        assert!((1..=5).all(|host| take(host, 0).is_ok()));
        assert_eq!(take(6, 20), Err(Duration::from_secs(40)));
        assert_eq!(take(6, 60), Ok(()));
        assert!(take(7, 61).is_err());
    }

    #[test]
    fn one_network_cannot_try_every_name_and_right_tries_are_free() {
        let mut throttle = Throttle::default();
        for _ in 0..100 {
            throttle.take(&from("ada", "2001:db8::1"), Duration::ZERO).unwrap();
            throttle.give_back(&from("ada", "2001:db8::1"));
        }
        let tries = (0..100).map(|n| from(&format!("u{n}"), &format!("2001:db8::{n}")));
        assert_eq!(tries.filter(|it| throttle.take(it, Duration::ZERO).is_ok()).count(), 30);
    }
}
