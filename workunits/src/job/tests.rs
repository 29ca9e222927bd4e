use super::*;
use crate::UnitIndex;
use crate::params::Params;

fn job(text: &str) -> Result<JobFile, Invalid> {
    let job = JobFile::parse(&format!("{text}\n[split]\nrange = '1-3'"))?;
    job.check().and_then(|()| job.check_names(&["a b".into()])).map(|_| job)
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
fn a_name_that_would_reach_no_program_is_refused() {
    let check = |command: &[&str], names: &[&str]| {
        let job = JobFile::new(command.iter().map(|it| it.to_string()).collect(), Range::single());
        job.check_names(&Vec::from_iter(names.iter().map(|it| it.to_string())))
    };
    let shell = |script| check(&["sh", "-c", script], &["size", "имя"]);
    assert_eq!(
        shell("{size} $size $GLEANER_PARAM_SIZE {имя} ${other} ${GLEANER_PARAM_N:-3}"),
        Ok(vec![])
    );
    for script in [
        "{other}",
        "a $GLEANER_PARAM_size",
        "a $GLEANER_PARAM_ИМЯ",
        "a ${size}",
        "echo size=$size",
        "a $index",
    ] {
        assert!(shell(script).is_err(), "{script}");
    }
    assert!(shell("for size in 1; do index=2; a $size $index; done").is_ok());
    assert!(check(&["a", "$GLEANER_PARAM_N"], &["n"]).unwrap_err().0.contains("no shell"));
    assert!(check(&["a", "{T}", "{t}"], &["index", "T", "t"]).is_ok());
    assert!(check(&["a", "{index}"], &["index"]).is_err() && check(&["a"], &["T", "t"]).is_err());
}

proptest::proptest! {
    #[test]
    fn a_value_in_a_path_or_a_variable_stands_for_itself(value in "[a*?,{}\\[\\]!\\\\é -]{1,6}") {
        let text = "command = ['a', '{v}']\nenv.V = '{v}'\noutputs = ['{v}-*.{csv,png}', 'x{v}']";
        let job = JobFile::parse(&format!("{text}\nsplit.range = '1'")).unwrap();
        let unit = job.invocation(UnitIndex(1), &Params::from([("v".into(), value.clone())])).unwrap();
        assert!(unit.command[1] == value && unit.env.iter().all(|it| it.1 == value));
        let matches = |at: usize, name: String| unit.outputs[at].matches(&name.parse().unwrap());
        assert!(matches(0, format!("{value}-1.png")) && !matches(0, "b-1.png".into()));
        assert!(matches(1, format!("x{value}")) && !unit.outputs[1].has_wildcard());
    }
}

#[test]
fn a_files_name_is_no_option() {
    let text =
        "command = ['a', '{file}', 'out-{file}']\noutputs = ['out-{file}']\nsplit.each_file = '*'";
    let params = Params::from([("file".into(), "-5C".into())]);
    let unit = JobFile::parse(text).unwrap().invocation(UnitIndex(0), &params).unwrap();
    assert_eq!(unit.command, ["a", "./-5C", "out--5C"]);
    assert_eq!((&*unit.env[0].1, unit.outputs[0].as_str()), ("./-5C", "out--5C"));
}

#[test]
fn a_rewording_runs_the_same_commands() {
    let parse = |text: &str| JobFile::parse(&format!("split.table = 't'\n{text}")).unwrap();
    let first = parse("command = ['a', '{n}', '{other} $n $m']");
    let is_same = |text| parse(text).is_a_rewording_of(&first, &["n".into()]);
    assert!(is_same(
        "command = ['a', '{n}', '{{other}} ${{n}} ${m:-}']\nsplit.encoding = 'cp1252'"
    ));
    for text in [
        "command = ['a', '{n:02}', '{other} $n $m']",
        "command = ['a', '{n}', '{other} $n $m']\nsuccess = [1]",
    ] {
        assert!(!is_same(text), "{text}");
    }
}

#[test]
fn a_spec_survives_json() {
    let file = job("command = ['a']\n[checkpoint]\nfiles = ['s']\nsignal = 'SIGUSR1'").unwrap();
    let spec: JobSpec = file.with_files(vec![Digest::of("x")], Vec::new(), Split::Open);
    let json = serde_json::to_string(&spec).unwrap();
    assert_eq!(serde_json::from_str::<JobSpec>(&json).unwrap(), spec);
}

#[test]
fn a_cube_is_a_list_of_words_to_a_shell() {
    let text = "command = ['sh', '-c', 'solve {cube}']\nsplit.cubes = { cnf = 'f', variables = 2 }";
    let params = Params::from([("cube".into(), "-1 2".into())]);
    let unit = JobFile::parse(text).unwrap().invocation(UnitIndex(0), &params).unwrap();
    assert_eq!(unit.command[2], "solve -1 2");
}
