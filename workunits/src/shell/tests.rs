use std::process::Command;

use proptest::prelude::*;

use crate::job::{Invocation, JobFile};
use crate::params::Params;
use crate::range::Range;
use crate::{Invalid, UnitIndex};

fn unit(command: &[&str], value: &str) -> Result<Invocation, Invalid> {
    let job = JobFile::new(command.iter().map(|it| it.to_string()).collect(), Range::single());
    job.invocation(UnitIndex(2), &Params::from([("v".into(), value.into())]))
}

fn printed(command: &[&str], value: &str) -> String {
    let (Invocation { command, env, .. }, folder) =
        (unit(command, value).unwrap(), tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("bystander"), "").unwrap();
    let mut program = Command::new(&command[0]);
    let output = program.args(&command[1..]).envs(env).current_dir(&folder).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// Each prints `<VALUE>`.
const PLACES: [&str; 22] = [
    "printf '<%s>' {v}",
    "printf '<%s>' '{v}'",
    "printf '<%s>' \"{v}\"",
    "printf %s \\<{v}\\> | cat",
    "printf %s '<{v}>' \"\"",
    "printf %s \"$(printf '<%s>' {v})\"",
    "printf %s \"$(printf %s \"<{v}>\")\"",
    "printf %s \"`printf '<%s>' '{v}'`\"",
    "(x={v}; printf '<%s>' \"$x\")",
    "printf '<%s>' \"${unset:-{v}}\"",
    "printf '<%s>' ${unset:-{v}}",
    "for x in {v}; do printf '<%s>' \"$x\"; done",
    "printf %s \"$(case a in a) printf '<%s>' {v};; esac)\"",
    "case {v} in {v}) printf '<%s>' \"$GLEANER_PARAM_V\";; esac",
    "# it's {v}\nprintf '<%s>' {v} # and \"{v}",
    "x=$(cat <<END\n<{v}>\nEND\n); printf %s \"$x\"",
    ": <<'A' <<-B\nit's\nA\n\t\"\n\tB\nprintf '<%s>' {v}",
    "printf %s \"$(: case)<{v}>\"",
    "printf '%.0s<%s>' eval {v}",
    "printf '<%s>' {v}>out; cat out",
    "x=; printf '<%s>' $x{v}",
    ": $((1 << (2))) \"it's\" \\' ${#x}; sh -c 'printf \"<%s>\" \"$1\"' - {v}",
];

proptest! {
    #![proptest_config(ProptestConfig::with_cases(150))]
    #[test]
    fn any_value_arrives_exactly_wherever_it_stands(
        value in "([ \t\n'\"`$\\\\*?#~!&|;<>(){}\\[\\]=,%2a-]|\\$\\(id\\)|END|\\{v\\}|[^\\x00]){0,8}",
    ) {
        let script = PLACES.join("\n");
        for shell in ["sh", "bash"] {
            prop_assert_eq!(printed(&[shell, "-c", &script], &value), format!("<{value}>").repeat(PLACES.len()));
            let as_argument = printed(&[shell, "-c", "printf '<%s>' \"$1\"", "-", "{v}"], &value);
            prop_assert_eq!(as_argument, format!("<{value}>"));
        }
    }

    #[test]
    fn any_script_has_a_place_for_each_value(script in "([ \n'\"`$\\\\#<(){}é-]|<<|E|\\x00){0,30}") {
        prop_assert_eq!(super::places::find(&script).len(), script.matches('\0').count());
    }
}

#[test]
fn a_shell_is_found_behind_other_programs_and_its_options() {
    for start in ["/bin/sh -c", "env A=1 timeout 9 bash -euo pipefail -c", "bash --norc -ec --"] {
        let command = Vec::from_iter(start.split(' ').chain(["echo {v}"]));
        assert_eq!(printed(&command, "a;  b"), "a;  b\n");
    }
    assert_eq!(unit(&["bash", "run.sh", "-c", "x {v}"], "a;b").unwrap().command[3], "x a;b");
}

#[test]
fn plain_values_and_whole_scripts_stay_as_they_are() {
    let script = "echo {1..{index}} $(({index} * 2)) {v}; cat <<'E'\n{v}\nE";
    assert_eq!(printed(&["bash", "-c", script], "a/b"), "1 2 4 a/b\na/b\n");
    assert_eq!(printed(&["sh", "-c", "echo {index}>f; cat f"], ""), "2\n");
    assert_eq!(printed(&["sh", "-c", "cat <<'E'\n{v}\nE"], "$a 'b"), "$a 'b\n");
    assert_eq!(printed(&["sh", "-c", "{v}"], "echo a; echo b"), "a\nb\n");
}

#[test]
fn a_value_that_would_be_read_as_code_is_refused() {
    let scripts = [
        "echo $(({v}))",
        "eval echo {v}",
        "ssh host 'ls {v}'",
        "xargs sh -c \"echo {v}\"",
        "bash <<E\necho {v}\nE",
        "cat <<'E'\n{v}\nE",
        "cat <<E | sh\necho {v}\nE",
        "echo \\{v}",
    ];
    let commands =
        scripts.map(|it| ["bash", "-c", it]).into_iter().chain([["csh", "-c", "ls {v}"]]);
    for command in commands {
        assert!(unit(&command, "a\nb").unwrap_err().0.contains("$GLEANER_PARAM_V"), "{command:?}");
        assert!(unit(&command, "7").is_ok());
    }
}
