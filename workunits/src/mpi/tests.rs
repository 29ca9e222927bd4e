use proptest::prelude::*;

use super::SchedulerFamily::{Pbs, Slurm, Torque};
use super::*;

fn with(lines: &str, given: Mpi) -> Mpi {
    let parts = Part::ALL.iter().copied().filter(|&part| given.overrides(part));
    let is_given = |part: &Part| match part {
        Part::Ranks => given.ranks > 0,
        Part::Time => given.time > Span::ZERO,
        _ => true,
    };
    let (overrides, script) =
        (Some(parts.filter(is_given).collect()), format!("#!/bin/sh -e\n{lines}\n"));
    Mpi { script: Some(script), overrides, ..given }.complete().unwrap()
}

fn read(lines: &str) -> Mpi {
    with(lines, Mpi::default())
}

fn request(mpi: &Mpi, family: SchedulerFamily) -> Result<Request, Invalid> {
    Request::new(mpi, &Terms::new(family, "wave"))
}

fn through_a_server(lines: &str, family: SchedulerFamily) -> Request {
    let terms = Terms { partition: Some("ours"), ..Terms::foreseen(family, "50%") };
    Request::new(&read(lines), &terms).unwrap()
}

#[test]
fn every_system_s_way_of_asking_gives_one_description() {
    let spellings = [
        "#SBATCH -N2 -n 8 --time=90 --mem=4G -J wave # why\n#SBATCH --gres=gpu:1",
        "#SBATCH --nodes 2\n\n# note\n#SBATCH --tasks-per-node=4 -t 0-1:30 --mem 4096#MiB\n#SBATCH --job='wave' --gpus-per-node=1",
        "#SBATCH -n8 --ntasks-per-node=4 -t1:30:00 --mem=4gb -vJwave --gres=gpu",
        "#PBS -l select=2:ncpus=4:mpiprocs=4:mem=4gb:ngpus=1,walltime=5400 \\\n -N wave\n #PBS -l place=scatter",
    ];
    for lines in spellings {
        let mpi = read(lines);
        assert_eq!(mpi.size(), "8 cores on 2 nodes, 4GiB a node, 1 GPU a node", "{lines}");
        let script = mpi.batch_script().unwrap();
        assert_eq!((mpi.minutes(), script.name(), script.warnings.len()), (90, Some("wave"), 0));
        assert_eq!(script.interpreter().unwrap(), ["/bin/sh", "-e"]);
        assert!(
            [Slurm, Pbs, Torque].iter().all(|&family| request(&mpi, family).is_ok()),
            "{lines}"
        );
    }
    let others = [
        ("#PBS -l nodes=2:ppn=4,mem=8gb", "8 cores on 2 nodes, 1GiB a rank"),
        ("#PBS -l select=64:ncpus=1:mem=1gb", "64 cores, 1GiB a rank"),
        ("#PBS -l select=4:ncpus=1:mpiprocs=1,place=scatter", "4 cores on 4 nodes"),
        ("#PBS -l place=pack\n#PBS -l select=4:ncpus=2:mem=1gb", "8 cores on 1 node, 4GiB a node"),
        ("#PBS -l select=2:ncpus=4:mpiprocs=4+1:ncpus=2", "10 cores"),
        ("#SBATCH -n 2 --cpus-per-t=4 --mem-per-cpu=1G", "8 cores, 4GiB a rank"),
        ("#SBATCH --ntasks=2 --cpus-per-t=3 --mem=1G", "6 cores, 1GiB a node"),
        ("#SBATCH -N 2 -n 8\n#SBATCH hetjob\n#SBATCH -n 1 -c 2", "10 cores"),
        (
            "#SBATCH -N 1 --gpus-per-node=a100:4 --ntasks-per-gpu=1",
            "4 cores on 1 node, 4 GPUs a node",
        ),
        ("#SBATCH -N 2 -n 64 --overcommit", "2 cores on 2 nodes"),
    ];
    for (lines, size) in others {
        assert_eq!(read(lines).size(), size);
    }
}

#[test]
fn what_is_not_provably_equal_stays_on_its_own_system_word_for_word() {
    let cases = [
        (Slurm, "#SBATCH  --constraint='a|b'   # fast"),
        (Slurm, "#SBATCH --new-option=1"),
        (Slurm, "#SBATCH -L matlab -w n1 -z"),
        (Slurm, "#SBATCH -N 2-4"),
        (Slurm, "#SBATCH --mem=0"),
        (Slurm, "#SBATCH --gres=gpu:a100:1"),
        (Slurm, "#SBATCH --exclusive=user"),
        (Slurm, "#SBATCH --exclusive -N 2"),
        (Slurm, "#SBATCH --arr=1-3"),
        (Slurm, "#SBATCH --depend=afterok:3"),
        (Slurm, "#SBATCH --chdir=/x"),
        (Slurm, "#SBATCH --signal=B:USR1@60"),
        (Slurm, "#SBATCH --time=UNLIMITED"),
        (Slurm, "#SBATCH hetjob"),
        (Pbs, "#PBS -l select=2:ncpus=4:gpu_type=a100"),
        (Pbs, "#PBS -l select=1:ncpus=2+1:ncpus=4"),
        (Pbs, "#PBS -l select=1:ncpus=8:mpiprocs=3"),
        (Pbs, "#PBS -l place=scatter:group=rack"),
        (Pbs, "#PBS -J 1-9"),
        (Torque, "#PBS -l nodes=1:ppn=2:gpus=1:fast"),
        (Torque, "#PBS -d /x"),
    ];
    for (own, line) in cases {
        let Request { header, options, is_whole, .. } = request(&read(line), own).unwrap();
        assert_eq!((header, options.len(), is_whole), (format!("{line}\n"), 0, true));
        for other in [Slurm, Pbs, Torque].into_iter().filter(|&it| it != own) {
            let error = request(&read(line), other).unwrap_err().0;
            assert!(error.contains(line.split_whitespace().nth(1).unwrap()), "{error}");
        }
    }
    let refusals = [
        (Slurm, "#PBS -l walltime=60\n#PBS -l walltime=90", "`#PBS -l walltime=90`"),
        (Slurm, "#PBS -N a\ncd $PBS_O_WORKDIR; echo $PBS_ARRAYID", "reads $PBS_ARRAYID"),
        (Slurm, "#PBS -N a\npbsdsh a", "calls `pbsdsh`"),
        (Pbs, "#SBATCH -n 2\nsrun a", "calls `srun`"),
        (Slurm, "#PBS -l nodes=2:ppn=4,ncpus=8", "`#PBS -l ncpus=8`"),
        (Torque, "#PBS -l select=2\nqstat; echo $NCPUS", "reads $NCPUS"),
        (Torque, "#SBATCH -n 2 -c 4", "several cores"),
        (Pbs, "#PBS -m abe\n#SBATCH -N 4\nsrun a", "calls `srun`"),
        (Slurm, "#SBATCH -C fast\n#PBS -l nodes=2", "`#SBATCH -C fast`"),
        (Pbs, "#SBATCH -N 4 -n 6", "6 ranks evenly over 4 nodes"),
        (Pbs, "#SBATCH -n 6 --mem=1G", "the number of nodes"),
    ];
    for (family, lines, cause) in refusals {
        assert!(request(&read(lines), family).unwrap_err().0.contains(cause), "{lines}");
    }
    let translated =
        request(&read("#PBS -m abe -v A=1\nNCPUS=4; echo $NCPUS # srun"), Slurm).unwrap();
    assert_eq!(translated.warnings, ["`#PBS -m abe` is left out on Slurm"]);
    assert_eq!(translated.env["A"], "1");
}

#[test]
fn a_script_with_both_kinds_of_directives_is_at_home_on_both() {
    let mpi = read("#SBATCH -n 2 -C fast\n#PBS -l select=2:fast=true");
    assert_eq!(request(&mpi, Slurm).unwrap().header, "#SBATCH -n 2 -C fast\n");
    assert_eq!(request(&mpi, Pbs).unwrap().header, "#PBS -l select=2:fast=true\n");
    let stray =
        request(&read("#SBATCH -A x\n#PBS_NODEFILE isn't used\n#PBS -l nodes=2"), Slurm).unwrap();
    assert!(stray.header.contains("--nodes=2") && stray.warnings.len() == 1, "{stray:?}");
    let ignored = read("  #SBATCH -n 2\ntrue\n#PBS -N late");
    let warnings = ignored.batch_script().unwrap().warnings;
    assert!(
        ignored.ranks == 1 && warnings[0].contains("indented") && warnings[1].contains("follows")
    );
}

#[test]
fn an_open_quote_is_refused_with_its_line() {
    assert!(BatchScript::read("#SBATCH -J 'a").unwrap_err().0.starts_with("line 1"));
}

#[test]
fn overrides_are_options_and_leave_the_rest_of_a_directive_alone() {
    let (nodes, memory) = (Mpi { nodes: Some(3), ..Mpi::default() }, Some(Size::gibibytes(2)));
    let exclusive = Mpi { exclusive: true, ..Mpi::default() };
    let cases = [
        (
            Slurm,
            "#SBATCH -N 2 --ntasks-per-node=4",
            nodes.clone(),
            "--nodes=3",
            "-N 2 --ntasks-per-node=4",
        ),
        (
            Slurm,
            "#SBATCH -n 2 --mem-per-cpu=1G",
            Mpi { memory, ..Mpi::default() },
            "--mem=2048",
            "-n 2",
        ),
        (
            Slurm,
            "#SBATCH --gres=ssd:9,gpu:a100:1 -n2",
            Mpi { gpus: 2, ..Mpi::default() },
            "--gres=ssd:9,gpu:a100:2",
            "-n2",
        ),
        (
            Pbs,
            "#PBS -l select=2:ncpus=3:mpiprocs=3:type=x,walltime=9",
            nodes.clone(),
            "-l select=3:ncpus=2:mpiprocs=2:type=x -l place=scatter",
            "-l walltime=9",
        ),
        (
            Pbs,
            "#PBS -l select=1+2,place=pack:group=a",
            exclusive,
            "-l place=pack:excl:group=a",
            "-l select=1+2",
        ),
        (
            Torque,
            "#PBS -j oe -l nodes=1:ppn=6:fast",
            nodes.clone(),
            "-l nodes=3:ppn=2:fast",
            "-j oe",
        ),
    ];
    for (family, lines, given, options, left) in cases {
        let request = request(&with(lines, given), family).unwrap();
        assert_eq!(request.options.join(" "), options);
        assert_eq!(request.header.trim().split_once(' ').unwrap().1, left);
    }
    for resource in
        ["select=2+1", "ncpus=48", "nodes=2:ppn=4:ib", "select=2:ncpus=4:mpiprocs=8", "ngpus=4"]
    {
        let mpi = with(&format!("#PBS -l {resource}"), Mpi { ranks: 6, ..Mpi::default() });
        assert!(request(&mpi, Pbs).unwrap_err().0.contains(resource), "{resource}");
    }
}

#[test]
fn through_a_server_the_queue_and_the_account_are_the_cluster_s() {
    let slurm = through_a_server(
        "#SBATCH -Op big --acco theirs -C \"a b\" -o %x-%%x.log\n#SBATCH -A x",
        Slurm,
    );
    assert_eq!(slurm.header, "#SBATCH -O -C \"a b\" -o %x-%%x.log\n");
    let options =
        "--job-name=mpi-ID --partition=ours --no-requeue --ignore-pbs --output=50%%-%%x.log";
    assert_eq!((slurm.options.join(" "), slurm.warnings.len()), (options.into(), 3));
    let pbs =
        through_a_server("#PBS -q big@far -P theirs -r y -v A=1,B -W umask=22,Account_Name=x", Pbs);
    assert_eq!((&*pbs.header, &*pbs.env["A"]), ("#PBS -r y -W umask=22\n", "1"));
    assert_eq!(pbs.options[2..], ["-q", "ours", "-j", "oe", "-o", "…/pbs.out"]);

    let refusal = |lines| read(lines).batch_script().unwrap().check_for_a_server().unwrap_err().0;
    let refused = [
        "#SBATCH -a 1-3",
        "#SBATCH -M far",
        "#PBS -W depend=afterok:1",
        "#SBATCH -W",
        "#PBS -W Job_Name=x",
    ];
    for lines in refused {
        assert!(refusal(lines).contains(lines), "{}", refusal(lines));
    }
    assert!(refusal("a && sbatch $0").contains("`sbatch`"));
    assert!(read("echo 'usage: sbatch me'").batch_script().unwrap().check_for_a_server().is_ok());
}

#[test]
fn a_script_on_its_own_system_gets_only_the_variables_that_it_lacks() {
    let lacking = |lines| request(&read(lines), Slurm).unwrap().usual_variables;
    assert!(
        lacking("#SBATCH -n 2\na $SLURM_NTASKS $SLURM_JOB_ID ${SLURM_CPUS_PER_TASK:-8}").is_empty()
    );
    assert_eq!(lacking("#SBATCH -N 2\na $SLURM_NTASKS $PBS_NP"), ["PBS_NP", "SLURM_NTASKS"]);
    assert!(
        lacking("#SBATCH -N 2\necho $SLURM_NTASKS; [ -n \"$PBS_JOBID\" ] || srun a").is_empty()
    );
}

#[test]
fn zero_ranks_and_a_launcher_inside_a_launcher_are_refused() {
    for line in ["-n 0", "-N 0", "-c 0", "--ntasks-per-node=0", "-n 4 --ntasks-per-node=0"] {
        assert!(
            read(&format!("#SBATCH -t 1 {line}")).check().unwrap_err().0.contains("no ranks"),
            "{line}"
        );
    }
    for line in ["select=0", "select=1:ncpus=2:mpiprocs=0", "nodes=2:ppn=0", "procs=0"] {
        assert!(
            read(&format!("#PBS -l walltime=9,{line}")).check().unwrap_err().0.contains("no ranks"),
            "{line}"
        );
    }
    let (four, serial) = (Mpi { ranks: 4, ..Mpi::default() }, Mpi { ranks: 1, ..Mpi::default() });
    for line in [
        "mpirun -np 4 a",
        "/opt/bin/mpiexec.hydra a",
        "env A=1 srun a",
        "sh -c cd x; time mpirun a",
    ] {
        assert!(four.check_launch(line).is_err() && serial.check_launch(line).is_ok(), "{line}");
    }
    for line in ["./a --launcher mpirun", "./my-srun", "# mpirun a"] {
        assert!(four.check_launch(line).is_ok(), "{line}");
    }
}

#[test]
fn a_job_fits_by_its_nodes_and_not_by_their_sum() {
    let nodes = [(Resources { cores: 4, memory: Size::gibibytes(8), gpus: 0 }, 2)];
    let fits = |lines| read(lines).least_on(Pbs).fits(nodes);
    assert!(fits("#SBATCH -n 8") && fits("#SBATCH -N 2 -n 2 -c 3 --mem=8G"));
    assert!(fits("#PBS -l select=4:ncpus=2:mpiprocs=2"));
    for lines in [
        "#SBATCH -n 9",
        "#SBATCH -N 1 -n 5",
        "#SBATCH -N 3",
        "#SBATCH -c 5 -n 1",
        "#SBATCH -n 6 --mem-per-cpu=3G",
        "#SBATCH -n 1 --gres=gpu",
        "#PBS -l select=4:ncpus=2:mpiprocs=2,place=scatter",
    ] {
        assert!(!fits(lines), "{lines}");
    }
}

proptest! {
    #[test]
    fn no_script_causes_a_panic(
        line in r#"#(PBS|SBATCH)( (-[OVlNtcvé]{1,2}|--(mem|gres|time|nodes|ntasks-per-gpu|signal)|hetjob)[ =]?((select|nodes|walltime|place)=)?([0-9:,=+'\\é-]|gpu|ppn|ncpus|4294967295){0,9}){1,4}"#,
        nodes in prop::option::of(0..3u32),
    ) {
        let overrides = Some(nodes.map(|_| Part::Nodes).into_iter().collect());
        if let Ok(mpi) = (Mpi { script: Some(line), nodes, overrides, ..Mpi::default() }).complete() {
            prop_assert_eq!(mpi.clone().complete(), Ok(mpi.clone()));
            for family in [Slurm, Pbs, Torque] {
                let header = request(&mpi.least_on(family), family).map(|it| it.header);
                prop_assert!(header.unwrap_or_default().lines().all(|line| line.starts_with('#')));
            }
        }
    }
}

#[test]
fn exported_variables_travel_or_are_refused() {
    let inherited = |line: &str| {
        let (script, mut env) = (
            format!("{line}\ntrap KEY; KEY=1; echo $KEY $HOME; STEPS=${{STEPS:-9}}"),
            Default::default(),
        );
        let own = |name: &str| ["STEPS", "HOME", "KEY"].contains(&name).then(|| "5".to_owned());
        let inherited = BatchScript::read(&script).unwrap().inherit(&mut env, own);
        inherited.map(|()| Vec::from_iter(env.into_keys()))
    };
    for line in ["#SBATCH --export=STEPS,UNSET", "#SBATCH --export=ALL,STEPS", "#PBS -v STEPS"] {
        assert_eq!(inherited(line).unwrap(), ["STEPS"]);
    }
    for line in ["#SBATCH --export=all", "#SBATCH -n 1", "#PBS -V"] {
        assert!(inherited(line).unwrap_err().0.contains("--env STEPS="));
    }
}
