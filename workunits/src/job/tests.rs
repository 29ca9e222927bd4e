use super::*;
use crate::UnitIndex;
use crate::params::Params;

fn job(text: &str) -> Result<JobFile, Invalid> {
    let job = JobFile::parse(&format!("{text}\n[split]\nrange = '1-3'"))?;
    job.check().and_then(|()| job.check_names(&[])).map(|_| job)
}

#[test]
fn a_command_and_a_splitter_are_enough() {
    let parsed = job("command = ['./a']").unwrap();
    assert_eq!(parsed, Job::new(vec!["./a".into()], "1-3".parse().unwrap()));
    assert_eq!(parsed.own_program(), Ok(Some("a".parse().unwrap())));
}

#[test]
fn parameters_reach_arguments_environment_and_paths() {
    let text = "command = ['a', '-s{index}{a b}']\noutputs = ['o{index}']\n\
                    env = { T = '{cores}' }\n[needs]\ncores = 4";
    let params = Params::from([("a b".into(), "{cores}".into())]);
    let invocation = job(text).unwrap().invocation(UnitIndex(2), &params).unwrap();
    assert_eq!(invocation.command, ["a", "-s2{cores}"]);
    assert_eq!(
        invocation.env,
        [("T".into(), "4".into()), ("GLEANER_PARAM_A_B".into(), "{cores}".into())]
    );
    assert_eq!(invocation.outputs[0].as_str(), "o2");
}

#[test]
fn mistakes_name_their_key() {
    let cases = [
        ("command = []", "`command`"),
        ("command = ['../a']", "command: the path"),
        ("command = ['a', '{idex}']", "command: {idex}"),
        ("command = ['a']\noutputs = ['../x']", "line 2"),
        ("command = ['a']\n[needs]\ncores = 0", "needs.cores"),
        ("command = ['a']\n[needs]\ncore = 2", "`cores`"),
        ("command = ['a']\nstop_when = {}", "`stop_when` needs"),
        ("command = ['a']\nstop_when.stdout = '('", "line 2: \"(\" is not a regular"),
        ("command = ['a']\nquorum = 0", "`quorum` must"),
        ("command = ['a']\ntolerance = 1e-6", "{ relative = 1e-9 }"),
        ("command = ['a']\ntolerance.absolute = nan", "`absolute` from 0"),
        ("command = ['a']\ncompare_stdout = false\nstop_when.stdout = 'a'", "a lie"),
        ("command = ['a']\nkind = 'boinc'", "boinc-app"),
        ("command = ['a']\nkind = 'boinc-app'\ncheckpoint.signal = 'INT'", "told to quit"),
        ("command = ['a']\n[checkpoint]", "nothing to save"),
        ("command = ['a']\n[checkpoint]\nsignal = 'KILL'", "USR1"),
    ];
    for (text, cause) in cases {
        let error = job(text).unwrap_err().0;
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn a_name_that_would_reach_no_program_gets_a_warning() {
    let warnings = |command| {
        job(&format!("command = ['a', '{command}']"))
            .unwrap()
            .check_names(&["size".into(), "имя".into()])
            .unwrap()
    };
    assert_eq!(warnings("{size} $GLEANER_PARAM_SIZE {имя} ${other}"), [""; 0]);
    for command in ["{other}", "$GLEANER_PARAM_size", "$GLEANER_PARAM_ИМЯ"] {
        assert_eq!(warnings(command).len(), 1, "{command}");
    }
}

#[test]
fn a_spec_survives_json() {
    let file = job("command = ['a']\n[checkpoint]\nfiles = ['s']\nsignal = 'SIGUSR1'").unwrap();
    let spec: JobSpec = file.with_files(vec![Digest::of("x")], Split::Open);
    let json = serde_json::to_string(&spec).unwrap();
    assert_eq!(serde_json::from_str::<JobSpec>(&json).unwrap(), spec);
}
