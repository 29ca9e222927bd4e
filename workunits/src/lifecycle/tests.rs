use super::*;

fn failed() -> Ending {
    Ending::Failed { reason: "exit code 1".into() }
}

fn finished() -> Ending {
    Ending::Finished { outputs: Vec::new() }
}

fn checkpoint(run: Run, sequence: u32) -> Checkpoint {
    let removed = vec![format!("step-{}-{sequence}", run.number).parse().unwrap()];
    Checkpoint {
        order: SaveOrder { attempt: run.number, sequence },
        contents: Contents { removed, ..Contents::default() },
        is_doubted: false,
        volunteer: run.volunteer,
    }
}

/// How many attempts end this way before the unit fails.
fn attempts_until_failure(ending: &Ending, save_each_time: bool) -> Option<u32> {
    let mut unit = Unit::default();
    (1..=1000).find(|_| {
        let run = unit.lease(None);
        if save_each_time {
            unit.save(checkpoint(run, 1));
        }
        unit.end(run, ending, 2);
        unit.state() == UnitState::Failed
    })
}

#[test]
fn failures_use_retries() {
    assert_eq!(attempts_until_failure(&failed(), false), Some(3));
    assert_eq!(attempts_until_failure(&failed(), true), Some(3));
}

#[test]
fn yields_and_bad_nodes_never_fail_a_unit() {
    let fault = Ending::NodeFault { reason: "no such file".into() };
    for ending in [Ending::Yielded, Ending::OutOfTime { longest: false }, Ending::Returned, fault] {
        assert_eq!(attempts_until_failure(&ending, false), None, "{ending}");
    }
}

#[test]
fn only_setbacks_without_progress_add_up() {
    let cases =
        [(Ending::Lost, 10), (Ending::OutOfTime { longest: true }, 3), (Ending::RunAgain, 10)];
    for (ending, limit) in cases {
        assert_eq!(attempts_until_failure(&ending, false), Some(limit), "{ending}");
        assert_eq!(attempts_until_failure(&ending, true), None, "{ending}");
    }
}

#[test]
fn a_unit_that_ran_out_of_time_asks_for_more() {
    let mut unit = Unit::default();
    let run = Run { time: Span::from_secs(600), ..unit.lease(None) };
    unit.end(run, &Ending::OutOfTime { longest: false }, 0);
    assert_eq!(unit.min_time(), Span::from_secs(1200));
}

#[test]
fn the_first_result_wins_even_from_an_expired_lease() {
    let mut unit = Unit::default();
    let first = unit.lease(None);
    unit.end(first, &Ending::Lost, 0);
    let second = unit.lease(None);
    unit.end(first, &finished(), 0);
    unit.end(second, &finished(), 0);
    assert_eq!((unit.state(), unit.decided_by()), (UnitState::Done, Some(first.number)));
}

#[test]
fn a_late_failure_leaves_the_newer_attempt_alone() {
    let mut unit = Unit::default();
    let first = unit.lease(None);
    unit.end(first, &Ending::Lost, 0);
    unit.lease(None);
    assert!(!unit.found(first.number));
    unit.end(first, &failed(), 0);
    assert_eq!(unit.state(), UnitState::Running);
}

#[test]
fn a_late_checkpoint_counts_unless_a_newer_attempt_has_saved() {
    let mut unit = Unit::default();
    let first = unit.lease(None);
    unit.end(first, &Ending::Lost, 0);
    let second = unit.lease(None);
    assert!(unit.save(checkpoint(first, 1)));
    assert!(!unit.save(checkpoint(first, 1)));
    assert!(unit.save(checkpoint(second, 1)));
    assert!(!unit.save(checkpoint(first, 2)));
}

#[test]
fn a_bad_checkpoint_gives_way_to_the_one_before_and_then_the_beginning() {
    let mut unit = Unit::default();
    let first = unit.lease(None);
    for sequence in 1..=3 {
        unit.save(checkpoint(first, sequence));
    }
    unit.end(first, &Ending::Yielded, 0);
    let tried: Vec<_> = (0..3)
        .map(|_| {
            assert_eq!(unit.state(), UnitState::Waiting);
            let run = unit.lease(None);
            unit.end(run, &failed(), 0);
            run.resumed_from.map(|order| order.sequence)
        })
        .collect();
    assert_eq!(tried, [Some(3), Some(2), None]);
    assert_eq!(unit.state(), UnitState::Failed);
    unit.retry();
    assert_eq!(unit.lease(None).resumed_from.map(|order| order.sequence), Some(3));
}

#[test]
fn a_doubted_checkpoint_goes_only_when_the_unit_has_got_on_without_it() {
    let mut unit = Unit::default();
    let first = unit.lease(None);
    unit.save(checkpoint(first, 1));
    let second = unit.lease(None);
    unit.end(second, &failed(), 0);
    let third = unit.lease(None);
    assert_eq!((third.resumed_from, unit.checkpoints().len()), (None, 1));
    unit.save(checkpoint(third, 1));
    assert_eq!(unit.checkpoints(), [checkpoint(third, 1)]);
}

#[test]
fn a_save_with_nothing_new_but_output_is_kept_and_is_no_progress() {
    let mut unit = Unit::default();
    let first = unit.lease(None);
    let mut again = checkpoint(first, 1);
    assert!(unit.save(again.clone()));
    let printed = crate::checkpoint::Chunks { first: Digest::of("x"), more: Vec::new(), size: 1 };
    (again.order.sequence, again.contents.stdout) = (2, Some(printed));
    assert!(!unit.save(again.clone()));
    assert!(unit.checkpoints().iter().map(|it| &it.contents).eq([&again.contents]));
}

#[test]
fn a_failure_that_was_the_nodes_is_taken_back_but_not_for_ever() {
    let mut unit = Unit::default();
    let attempts = (1..100).find(|_| {
        let run = unit.lease(None);
        unit.end(run, &failed(), 0);
        unit.excuse(run.number);
        unit.state() == UnitState::Failed
    });
    assert_eq!(attempts, Some(11));
}

#[test]
fn a_program_that_can_never_resume_fails_in_the_end() {
    let mut unit = Unit::default();
    for _ in 0..100 {
        let run = unit.lease(None);
        if run.resumed_from.is_some() {
            unit.end(run, &failed(), 2);
        } else {
            unit.save(checkpoint(run, 1));
            unit.end(run, &Ending::RunAgain, 2);
        }
        if unit.state() == UnitState::Failed {
            break;
        }
    }
    assert_eq!(unit.reason(), Some("exit code 1"));
}

const ANN: Option<VolunteerId> = Some(VolunteerId(1));
const BOB: Option<VolunteerId> = Some(VolunteerId(2));

#[test]
fn a_volunteers_checkpoint_is_for_them_alone_and_displaces_no_trusted_one() {
    let mut unit = Unit::default();
    let mut save_thrice = |volunteer| {
        let run = unit.lease(volunteer);
        (1..=3).for_each(|sequence| assert!(unit.save(checkpoint(run, sequence))));
        unit.end(run, &Ending::Yielded, 0);
        assert!(unit.checkpoints().len() <= 4);
        run.resumed_from.map(|order| order.attempt)
    };
    let sources = [ANN, None, ANN, ANN, BOB, ANN, None].map(&mut save_thrice);
    assert_eq!(sources, [None, None, Some(2), Some(3), Some(2), Some(4), Some(2)]);
}

#[test]
fn no_word_of_a_volunteer_settles_or_burdens_a_unit() {
    let reason = String::new();
    let endings = [
        finished(),
        failed(),
        Ending::Abandoned { reason },
        Ending::Hung { silence: Span::ZERO },
        Ending::Lost,
        Ending::OutOfTime { longest: true },
        Ending::Overtime,
        Ending::RunAgain,
    ];
    let mut unit = Unit::default();
    for ending in endings.iter().cycle().take(200) {
        let run = Run { time: Span::MAX, ..unit.lease(ANN) };
        unit.end(run, ending, 0);
        unit.review(Finding::Open);
        assert_eq!(unit.state(), UnitState::Waiting, "{ending}");
    }
    assert!(!unit.is_suspect() && unit.min_time() == Span::ZERO);
}

#[test]
fn a_late_vote_leaves_the_newer_attempt_alone_unless_it_completes_the_quorum() {
    let mut unit = Unit::default();
    let first = unit.lease(ANN);
    unit.end(first, &Ending::Lost, 0);
    unit.lease(None);
    unit.end(first, &finished(), 0);
    for finding in [Finding::Open, Finding::Failed(first.number, String::new())] {
        unit.review(finding);
        assert_eq!(unit.state(), UnitState::Running);
    }
    unit.review(Finding::Accepted(first.number));
    assert_eq!((unit.state(), unit.decided_by()), (UnitState::Done, Some(first.number)));
}

#[test]
fn only_the_latest_volunteers_keep_their_checkpoints() {
    let mut unit = Unit::default();
    for volunteer in [None].into_iter().chain((1..=10).map(|id| Some(VolunteerId(id)))) {
        let run = unit.lease(volunteer);
        unit.save(checkpoint(run, 1));
    }
    assert!(unit.savers().eq((3..=10).map(VolunteerId)) && unit.checkpoints_for(None).count() == 1);
}

#[test]
fn a_volunteer_starts_afresh_before_a_bad_checkpoint_counts_as_a_failure() {
    let mut unit = Unit::default();
    for volunteer in [None, ANN] {
        let run = unit.lease(volunteer);
        unit.save(checkpoint(run, 1));
    }
    let mut fail = || {
        let run = unit.lease(ANN);
        unit.end(run, &failed(), 0);
        (run.resumed_from.map(|order| order.attempt), unit.has_votes())
    };
    assert_eq!([fail(), fail(), fail()], [(Some(2), false), (Some(1), false), (None, true)]);
    assert!(unit.lease(None).resumed_from.is_some());
}

#[test]
fn a_late_failure_that_completes_the_quorum_fails_a_waiting_unit() {
    let mut unit = Unit::default();
    let run = unit.lease(ANN);
    unit.end(run, &Ending::Lost, 0);
    unit.review(Finding::Failed(run.number, "twice".into()));
    assert_eq!(unit.reason(), Some("twice"));
}
