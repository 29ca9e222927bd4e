use std::io::Write;

use proptest::prelude::*;

use super::*;

const SWF: &str = "; MaxProcs: 16 (4 a node)\n; MaxNodes: 4\n\
    1 50 -1 100 4 -1 -1 8 60 -1 1 7\n\
    2 10 -1 30.9 2 -1 -1 -1 -1 -1 1 9\n";

fn read(text: impl AsRef<[u8]>) -> Result<Workload, Invalid> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Workload::open(file.path(), None)
}

fn gzip(text: &str) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(text.as_bytes()).unwrap();
    packer.finish().unwrap()
}

#[test]
fn jobs_are_sorted_and_killed_at_their_limit() {
    let jobs = vec![
        Job { submit: 10, run: 30, limit: 30, width: 2, user: 1 },
        Job { submit: 50, run: 60, limit: 60, width: 8, user: 0 },
    ];
    let expected =
        Workload { processors: 16, node_size: 4, jobs, complete_from: 0, dropped: BTreeMap::new() };
    assert_eq!(read(SWF), Ok(expected));
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let windows = format!("\u{feff}{}", SWF.replace('\n', "\r\n"));
    let variants = [
        gzip(SWF),
        [gzip(&SWF[..20]), gzip(&SWF[20..])].concat(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        SWF.replace('\n', "\r").into_bytes(),
        SWF.replace(' ', "\t").trim_end().into(),
        [b"; caf\xe9\n\n", SWF.as_bytes()].concat(),
    ];
    for variant in variants {
        assert_eq!(read(&variant), read(SWF), "{variant:?}");
    }
}

#[test]
fn bad_records_are_counted_by_cause() {
    let bad = "3 1 2\n4 nan 0 5 1 0 0 1 9\n5 -1 0 5 1 0 0 1 9\n6 1 0 0 1 0 0 1 9\n\
               7 1 0 5 0 0 0 -1 9\n8 1 0 5 1 0 0 17 9\n9 1 0 5 1 0 0 1e30 9\n";
    let workload = read(format!("{SWF}{bad}")).unwrap();
    assert_eq!(workload.jobs, read(SWF).unwrap().jobs);
    assert_eq!(
        causes(&workload.dropped),
        "1 with a wrong number of fields, 1 with a field that cannot be read, \
         1 with no usable submit time, 1 with no usable run time, 1 with no processors, \
         2 with more processors than the machine has"
    );
}

#[test]
fn a_file_that_cannot_be_replayed_says_why() {
    let cases: [(&[u8], &str); 7] = [
        (b"", "empty"),
        (b"; MaxProcs: 4\n", "no jobs"),
        (b"name,age\nAda,36\n", "not a workload log"),
        (b"1 0 0 5 1 0 0 1 9\n", "--processors"),
        (b"; MaxProcs: 4\n1 0 0 5 9 0 0 9 9\n", "1 with more processors"),
        (&gzip(SWF)[..40], "cut off"),
        (b"JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n", "Submit is missing"),
    ];
    for (bytes, cause) in cases {
        let error = read(bytes).unwrap_err().0;
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn sacct_gives_jobs_and_the_size_of_the_machine() {
    let header = "JobID|JobName|User|Submit|Start|End|Timelimit|NCPUS|NNodes";
    let day = "2026-01-01T00";
    let text = format!(
        "{header}\n\
         1|a|b|ada|{day}:00:00|{day}:00:10|{day}:10:10|1-00:00:00|2K|64\n\
         1.batch|batch||{day}:00:10|{day}:00:10|{day}:10:10||32|1\n\
         {header}\n\
         2_7|c|bob|{day}:01:00|{day}:01:00|{day}:02:00|UNLIMITED|4|1\n\
         3|d|bob|{day}:02:00|None|{day}:03:00|10:00|4|1\n\
         4|e|bob|{day}:03:00|Unknown|Unknown|10:00|4|1\n"
    );
    let Workload { processors, node_size, jobs, dropped, .. } = read(text).unwrap();
    let submit = jobs[0].submit;
    assert_eq!(jobs[0], Job { submit, run: 600, limit: 86400, width: 2048, user: 0 });
    assert_eq!(jobs[1..], [Job { submit: submit + 60, run: 60, limit: 60, width: 4, user: 1 }]);
    assert_eq!((processors, node_size), (2052, 32));
    assert_eq!(dropped, BTreeMap::from([(Flaw::RunTime, 1), (Flaw::Unfinished, 1)]));
}

#[test]
fn a_bar_in_people_s_text_shifts_no_column() {
    let header = "Comment|JobID|JobName|User|Submit|Start|Elapsed|WorkDir|NCPUS|Constraints";
    let rows = ["|1|a|u|0|0|9|/w|4|", "x|7|1|a|5|b|u|0|0|9|/w|4|", "|1|a|u|0|0|9|/a|b|4|fast|big|"];
    let text = format!("{header}\n{}\n", rows.join("\n"));
    let Workload { jobs, dropped, .. } = read(text).unwrap();
    assert!(dropped.is_empty() && jobs.len() == 3, "{dropped:?}");
    assert!(jobs.iter().all(|job| (job.submit, job.run, job.width) == (0, 9, 4)), "{jobs:?}");
}

#[test]
fn the_jobs_that_an_export_s_window_cuts_through_keep_their_processors_busy() {
    let text = "JobID|Submit|Start|End|TimelimitRaw|NCPUS\n\
                1|100|500|5000|99|4\n2|200|2000|2300|99|4\n3|900|900|1000|99|4\n6|3000|3000|3100|99|4\n\
                4|4000|4000|Unknown|99|4\n5|4500|Unknown|Unknown|99|4\n";
    let workload = read(text).unwrap();
    let times = Vec::from_iter(workload.jobs.iter().map(|job| (job.submit, job.run)));
    assert_eq!(times, [(500, 4500), (900, 100), (1000, 300), (3000, 100), (4000, 99 * 60)]);
    assert_eq!((workload.window(), workload.processors), (1000..4000, 8));
}

proptest! {
    #[test]
    fn no_record_causes_a_panic(
        header in prop::sample::select(&["; MaxProcs: 8", "JobName|Submit|Start|Elapsed|NCPUS|NNodes"][..]),
        lines in "((-?[0-9]{1,19}|0|1e308|9K|1-02:03:04|x)[ |]){3,12}\n{1,4}",
    ) {
        if let Ok(workload) = read(format!("{header}\n{lines}")) {
            prop_assert!(workload.jobs.iter().all(|job| job.width <= workload.processors));
        }
    }
}
