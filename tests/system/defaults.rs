//! With no option given, what people typed is read rightly or refused, and nothing of theirs is harmed.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::support::{Grid, Home, Run, files_in};

fn printed(home: &Home, folder: &str) -> Vec<String> {
    let table = home.read(&format!("{folder}/results.csv"));
    let found = table.lines().filter_map(|row| row.split_once('<')?.1.split_once('>'));
    found.map(|(text, _)| text.to_owned()).collect()
}

#[test]
fn values_and_file_names_reach_a_shell_and_the_outputs_as_they_are() {
    let (home, names) = (Home::new(), ["-5C.dat", "[Na+] $5.dat", "a;b *.dat"]);
    names.iter().for_each(|name| drop(home.write(name, format!("<{name}>"))));
    let command = "command = ['sh', '-c', 'cat {file} | tee {file}-{index:02d}.csv']";
    home.write(
        "job.toml",
        format!("{command}\noutputs = ['{{file}}-*.{{csv,png}}']\nsplit.each_file = '*.dat'"),
    );
    let ran = home.gleaner("run job.toml").ran();
    assert!(ran.code == Some(0) && !ran.stderr.contains("warning"), "{ran:?}");
    assert_eq!(printed(&home, "results"), names);
    assert_eq!(home.read("results/1/[Na+] $5.dat-01.csv"), "<[Na+] $5.dat>");
}

#[test]
fn a_file_that_the_command_names_is_sent_and_what_a_trial_left_is_not() {
    let home = Home::new();
    for name in ["settings.ini", "my data/a", "log", "state.cpt", "in-2"] {
        home.write(name, name.replace(['.', ' ', '/'], ""));
    }
    let job = |script: &str, more: &str| {
        home.write(
            "job.toml",
            format!("command = ['sh', '-c', '{script}']\nsplit.range = '1-2'\n{more}"),
        );
    };
    job("echo new >>log; echo \"<$(cat settings.ini \"my data/a\" log)>\"", "");
    home.gleaner("run job.toml").text();
    assert_eq!(printed(&home, "results"), ["settingsinimydataanew"; 2]);
    job("cat state.cpt", "checkpoint.files = ['*.cpt']");
    home.gleaner("submit --dry-run job.toml")
        .is_refused("\"state.cpt\", which is here and is not sent");
    job("cat *.ini | wc -c", "");
    home.gleaner("submit --dry-run job.toml").is_refused("\"settings.ini\", which is here");
    job("cat in-{index}", "");
    home.gleaner("submit --dry-run job.toml").is_refused("unit 2: the command names \"in-2\"");
    home.write("job.toml", "command = ['./model {index}']\nsplit.range = '1'");
    home.gleaner("submit --dry-run job.toml").is_refused("an item of its own");
}

#[test]
fn a_list_with_no_header_is_refused_and_a_column_may_be_called_index() {
    let home = Home::new();
    home.write("job.toml", "command = ['echo', '{1}']\nsplit.table = 't'");
    home.write("t", "oak,wet\nelm,dry\n");
    home.gleaner("run job.toml").is_refused("add a header");
    let script = r#"echo "{\"e\": NaN, \"i\": \"<$GLEANER_PARAM_INDEX>\"}""#;
    home.write("job.toml", format!("command = ['sh', '-c', '{script}']\nsplit.table = 't'"));
    home.write("t", "sample,index\noak,ACGT\n");
    home.gleaner("run job.toml").text();
    let table = home.read("results/results.csv");
    assert!(
        table.starts_with("index,sample,params.index,") && table.contains(",NaN,<ACGT>"),
        "{table}"
    );
}

#[test]
fn a_run_continues_if_its_job_is_reworded_and_its_units_are_the_same() {
    let home = Home::new();
    let job = |keys: &str| {
        let command = "command = ['sh', '-c', 'echo x >>$TEST/runs; echo \"<{a}>\"']";
        home.write("job.toml", format!("{command}\n[split]\ntable = 't'\n{keys}"));
        home.gleaner("run job.toml")
    };
    home.write("t", b"a\ncaf\xe9\n");
    job("").is_refused("line 2 is damaged, or is not utf-8; set `split.encoding`");
    job("encoding = 'cp1252'").text();
    job("encoding = 'cp1251'").is_refused("have changed");
    home.write("t", "# now in UTF-8\na\ncafé\n");
    job("every_row = true").text();
    assert_eq!((home.read("runs"), printed(&home, "results")), ("x\n".into(), vec!["café".into()]));
}

#[test]
fn a_download_replaces_only_what_its_own_job_wrote() {
    let (grid, keys) = (Grid::new(), "outputs = ['out']\nretries = 0");
    let _worker = grid.worker(1);
    for word in ["first", "second"] {
        grid.finish(grid.submit(
            "1-2",
            &format!("echo {word} $RANDOM$RANDOM >out; (($1 == 1))"),
            keys,
        ));
    }
    grid.gleaner("results 1 --out here").text();
    let ran = grid.gleaner("results 2 --out here").ran();
    assert!(ran.code == Some(2) && ran.stderr.contains("not this job's"), "{ran:?}");
    assert!(grid.read("here/1/out").starts_with("first"));

    let fetch_anew = || {
        grid.gleaner("retry 1").text();
        grid.finish(1);
        grid.gleaner("results 1 --out here").ran().code
    };
    let earlier = grid.read("here/failed/2/out");
    assert!(fetch_anew() == Some(0) && grid.read("here/failed/2/out") != earlier);
    grid.write("here/failed/2/out", "my notes");
    assert!(fetch_anew() == Some(2) && grid.read("here/failed/2/out") == "my notes");
}

#[test]
fn a_run_keeps_what_its_user_has_put_into_its_folder() {
    let home = Home::new();
    home.job("1", "echo 1 >out; [[ -e $TEST/mended ]]", "outputs = ['out']\nretries = 0");
    assert_eq!(home.gleaner("run job.toml").ran().code, Some(1));
    for name in ["results/results.csv", "results/failed/1/notes", "mended"] {
        home.write(name, "mine");
    }
    home.gleaner("run job.toml --retry").text();
    assert_eq!(
        ["results.earlier-1.csv", "failed/1/notes"].map(|it| home.read(&format!("results/{it}"))),
        ["mine"; 2]
    );
    assert!(
        !home.path("results/failed/1/out").exists() && !home.path("results/failed.log").exists()
    );
    home.write("results/1/out", "edited");
    assert_eq!(home.gleaner("run job.toml").ran().code, Some(2));
    assert_eq!(home.read("results/1/out"), "edited");
}

#[test]
fn data_backups_and_tokens_are_private_in_open_folders() {
    let mut grid = Grid::local();
    grid.submit("1", "true", "");
    grid.kill_server();
    fs::create_dir(grid.path("backup")).unwrap();
    let open = |path: &_| fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    ["data", "data/blobs", "backup"].into_iter().for_each(|name| open(&grid.path(name)));
    files_in(&grid.path("data")).iter().for_each(open);
    grid.start_server();
    grid.gleaner("backup --data data backup").text();
    grid.gleaner("cluster add alpha")
        .stdout(fs::File::create(grid.path("new.token")).unwrap())
        .text();
    open(&grid.write("old.token", grid.token()));
    grid.gleaner(&format!("login {} --token-file old.token", grid.url())).text();
    let secrets = "data/gleaner.db data/gleaner.db-wal data/blobs data/admin.token backup/gleaner.db \
                   backup/blobs new.token old.token";
    for name in secrets.split(' ') {
        assert_eq!(grid.path(name).metadata().unwrap().permissions().mode() & 0o077, 0, "{name}");
    }
}

#[test]
fn a_workers_secrets_reach_only_its_own_users_units() {
    let grid = Grid::new();
    let ada = grid.ask("user add ada")["token"].as_str().unwrap().to_owned();
    let variables = [("CLOUD_KEY", "hush"), ("NOTE", "dear"), ("LIBRARIES", "/usr")];
    let _worker = grid.worker_command(1).envs(variables).start();
    let own = grid.submit("1", "echo $CLOUD_KEY $NOTE $LIBRARIES", "");
    grid.gleaner("submit job.toml").env("GLEANER_TOKEN", ada).text();
    assert_eq!(
        [own, own + 1].map(|job| grid.finish(job)[0]["stdout"].clone()),
        ["hush dear /usr\n", "/usr\n"]
    );
}

#[test]
fn a_token_goes_only_to_its_own_server() {
    let (grid, other) = (Grid::new(), Grid::new());
    grid.gleaner("status").env("GLEANER_TOKEN", other.token()).is_refused("is not from");
    let mut login = grid.gleaner(&format!("login {}", grid.url()));
    login.env("GLEANER_URL", other.url()).env("GLEANER_TOKEN", other.token());
    login.is_refused("no token was given");
}
