//! When volunteers' results count, and what becomes of a volunteer whose results do not.

use std::collections::HashSet;

use gleaner_protocol::volunteers::VolunteerState;
use gleaner_protocol::work::End;
use gleaner_workunits::lifecycle::{Ending, Finding};
use gleaner_workunits::{JobSpec, Name, VolunteerId, counted};
use serde::{Deserialize, Serialize};

/// With this many units waiting to be confirmed, volunteers begin no more of a job.
pub const MOST_UNCONFIRMED: i64 = 10_000;
/// How many more results than its quorum a unit gets before it is given up.
const SPARE_VOTES: usize = 4;
/// So many agreements make up for one disagreement.
const DOUBT_PER_DISAGREEMENT: i64 = 20;
const MOST_DOUBT: i64 = 4 * DOUBT_PER_DISAGREEMENT;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Volunteer {
    pub id: VolunteerId,
    pub name: Name,
    pub disabled: bool,
    pub agreed: i64,
    pub disagreed: i64,
    /// In milliseconds of one core.
    pub credit: i64,
    pub doubt: i64,
}

impl Volunteer {
    pub fn state(&self) -> VolunteerState {
        match self {
            Self { disabled: true, .. } => VolunteerState::Disabled,
            Self { doubt, .. } if *doubt > MOST_DOUBT => VolunteerState::Barred,
            _ => VolunteerState::Active,
        }
    }

    /// Books how a vote compares with the unit's result. Only an administrator lifts a bar.
    pub fn judge(&mut self, vote: &Vote, agrees: bool, job: &AgreementStats) {
        if agrees {
            self.agreed += 1;
            self.credit = self.credit.saturating_add(vote.core_time);
            self.doubt -= i64::from((1..=MOST_DOUBT).contains(&self.doubt));
        } else {
            self.disagreed += 1;
            self.doubt += if job.is_at_fault() { 0 } else { DOUBT_PER_DISAGREEMENT };
        }
    }
}

/// How well volunteers' results agree in one job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AgreementStats {
    /// Agreements less disagreements.
    balance: i64,
    first_dissenter: Option<VolunteerId>,
    has_other_dissenters: bool,
    /// Its log says that results have differed.
    pub is_disputed: bool,
}

impl AgreementStats {
    pub fn note(&mut self, volunteer: VolunteerId, agrees: bool) {
        self.balance += if agrees { 1 } else { -1 };
        if !agrees {
            self.has_other_dissenters |=
                *self.first_dissenter.get_or_insert(volunteer) != volunteer;
        }
    }

    /// A program that prints the time must not get everybody barred.
    fn is_at_fault(&self) -> bool {
        self.has_other_dissenters && self.balance < 0
    }
}

/// One volunteer's word on one unit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Vote {
    pub volunteer: Volunteer,
    /// Of its attempt.
    pub number: u32,
    pub end: End,
    /// What it earns if it is right, in milliseconds of one core.
    pub core_time: i64,
    pub is_judged: bool,
}

impl Vote {
    pub fn is_a_result(&self) -> bool {
        matches!(self.end.ending, Ending::Finished { .. })
    }

    fn counts(&self) -> bool {
        self.volunteer.state() == VolunteerState::Active
    }
}

/// The pairs of attempts whose results agree. With a tolerance, two that agree with a third may
/// still differ.
#[derive(Debug, Default)]
pub struct Agreements(HashSet<[u32; 2]>);

impl Agreements {
    pub fn add(&mut self, one: u32, other: u32) {
        self.0.extend([[one, other], [other, one]]);
    }

    pub fn has(&self, one: u32, other: u32) -> bool {
        one == other || self.0.contains(&[one, other])
    }
}

/// `votes` has at most one of each volunteer.
pub fn count(spec: &JobSpec, votes: &[Vote], agreements: &Agreements) -> Finding {
    let quorum = spec.quorum as usize;
    let (results, failures): (Vec<_>, Vec<_>) =
        votes.iter().filter(|it| it.counts()).partition(|it| it.is_a_result());
    // A result with no file of its standard output cannot vouch for all of another's.
    let vouches = |other: &Vote, one: &Vote| {
        agreements.has(one.number, other.number)
            && (one.end.whole_stdout.is_none() || other.end.whole_stdout.is_some())
    };
    let support = |one: &Vote| results.iter().filter(|other| vouches(other, one)).count();
    if let Some(winner) = results.iter().find(|it| support(it) >= quorum) {
        return Finding::Accepted(winner.number);
    }
    let enough_failures = if spec.retries > 0 { quorum.max(2) } else { quorum };
    match (failures.last(), results.last()) {
        (Some(last), _) if failures.len() >= enough_failures => {
            let cause = match &last.end.ending {
                Ending::Failed { reason } => reason.clone(),
                Ending::RunAgain => "it ended unfinished, with no new checkpoint".into(),
                ending => ending.to_string(),
            };
            let volunteers = counted(failures.len(), "volunteer");
            Finding::Failed(last.number, format!("{cause}, after {volunteers} had tried"))
        }
        (_, Some(last)) if results.len() >= quorum + SPARE_VOTES => Finding::Failed(
            last.number,
            format!(
                "no {quorum} of {} volunteers agree; see `tolerance` and `compare_stdout`",
                results.len()
            ),
        ),
        _ => Finding::Open,
    }
}

#[cfg(test)]
mod tests {
    use gleaner_workunits::Span;

    use super::*;

    fn vote(number: u32, word: char) -> Vote {
        let volunteer = Volunteer {
            id: VolunteerId(number.into()),
            name: Name::volunteers(),
            disabled: word.is_uppercase(),
            agreed: 0,
            disagreed: 0,
            credit: 0,
            doubt: 0,
        };
        let ending = match word {
            '!' => Ending::Failed { reason: "exit code 1".into() },
            _ => Ending::Finished { outputs: Vec::new() },
        };
        let end = End::new(ending, Span::ZERO);
        Vote { volunteer, number, end, core_time: 7, is_judged: false }
    }

    /// A letter is a result, a capital that of a disabled volunteer, and `!` a failure.
    fn finding(quorum: u32, words: &str) -> Finding {
        let spec = JobSpec { quorum, ..JobSpec::new(vec!["a".into()], "1".parse().unwrap()) };
        let (numbered, mut agreements) = (|| (1..).zip(words.chars()), Agreements::default());
        for (one, word) in numbered() {
            let alike = numbered().filter(|(_, other)| word.eq_ignore_ascii_case(other));
            alike.for_each(|(other, _)| agreements.add(one, other));
        }
        count(&spec, &Vec::from_iter(numbered().map(|(n, word)| vote(n, word))), &agreements)
    }

    #[test]
    fn a_result_needs_its_quorum() {
        for (quorum, words) in [(2, "a"), (2, "ab"), (2, "Aa"), (3, "aab"), (2, "a!"), (1, "!")] {
            assert_eq!(finding(quorum, words), Finding::Open, "{words}");
        }
        for (quorum, words, winner) in [(1, "a", 1), (2, "baa", 2), (2, "!aa", 2), (3, "abaa", 1)] {
            assert_eq!(finding(quorum, words), Finding::Accepted(winner), "{words}");
        }
    }

    #[test]
    fn a_unit_is_given_up_in_the_end() {
        assert!(matches!(finding(2, "!a!"), Finding::Failed(3, why) if why.contains("code 1")));
        assert_eq!(finding(2, "abcde"), Finding::Open);
        assert!(matches!(finding(2, "abcdef"), Finding::Failed(6, why) if why.contains("no 2 of")));
    }

    #[test]
    fn rare_mistakes_are_forgiven_and_a_bar_stays() {
        let vote = vote(1, 'a');
        let (mut volunteer, job) = (vote.volunteer.clone(), AgreementStats::default());
        (1..=1000).for_each(|count| volunteer.judge(&vote, count % 25 != 1, &job));
        assert_eq!((volunteer.state(), volunteer.credit), (VolunteerState::Active, 7 * 960));
        (0..4).for_each(|_| volunteer.judge(&vote, false, &job));
        assert_eq!(volunteer.state(), VolunteerState::Active);
        (0..1000).for_each(|count| volunteer.judge(&vote, count > 0, &job));
        assert_eq!(volunteer.state(), VolunteerState::Barred);
    }
}
