use proptest::prelude::*;

use super::*;

fn read(lines: &str) -> Directives {
    Directives::read(&format!("#!/bin/sh -e\n{lines}\nmpirun ./a\n")).unwrap()
}

#[test]
fn every_system_s_way_of_asking_gives_one_description() {
    let spellings = [
        "#SBATCH -N2 -n 8 --time=90 --mem=4G -J wave # why\n#SBATCH --gres=gpu:1",
        "#SBATCH --nodes 2\n\n# note\n#SBATCH --tasks-per-node=4 -t 0-1:30 --mem 4096\n#SBATCH --job-name='wave' --gpus-per-node=1",
        "#SBATCH -n8 --ntasks-per-node=4 -t1:30:00 --mem=4gb -Jwave --gres=gpu",
        "#PBS -l select=2:ncpus=4:mpiprocs=4:mem=4gb:ngpus=1,walltime=5400 -N wave\n#PBS -l place=scatter",
    ];
    for lines in spellings {
        let Directives { mpi, name, leftovers, warnings, interpreter, .. } = read(lines);
        assert_eq!(mpi.size(), "8 cores on 2 nodes, 4GiB a node, 1 GPU a node", "{lines}");
        assert_eq!(
            (mpi.minutes(), name.as_deref(), leftovers.len() + warnings.len()),
            (90, Some("wave"), 0)
        );
        assert_eq!(interpreter, ["/bin/sh", "-e"]);
    }
    let others = [
        ("#PBS -l nodes=2:ppn=4,mem=8gb", "8 cores on 2 nodes, 1GiB a rank"),
        ("#PBS -l select=64:ncpus=1:mem=1gb", "64 cores, 1GiB a rank"),
        ("#SBATCH -n 2 -c 4 --mem-per-cpu=1G", "8 cores, 4GiB a rank"),
    ];
    for (lines, size) in others {
        assert_eq!(read(lines).mpi.size(), size);
    }
}

#[test]
fn no_directive_is_dropped_without_a_word() {
    let read = read(
        "#PBS -q fast -m abe -l cput=10,nodes=1:bigmem -V\n#PBS -t 1-9 -p -5\n#SBATCH -n 2\necho $PBS_ARRAYID\n#PBS -N late",
    );
    let named = Vec::from_iter(read.leftovers.iter().map(|it| (&it.text[5..], it.is_vital)));
    let expected =
        ["-q fast", "-m abe", "-l cput=10", "-V", "-t 1-9", "-p -5"].map(|it| (it, it == "-t 1-9"));
    assert_eq!(named, expected);
    for (warning, part) in
        read.warnings.iter().zip(["bigmem", "another system", "follows a command"])
    {
        assert!(warning.contains(part), "{warning}");
    }
    assert_eq!(
        (read.warnings.len(), Vec::from_iter(read.foreign_variables())),
        (3, vec!["PBS_ARRAYID"])
    );
    for line in ["#PBS -l select=1:ncpus=2+1:ncpus=4", "#SBATCH -t soon", "#SBATCH -J 'a"] {
        assert!(Directives::read(line).unwrap_err().0.starts_with("line 1"));
    }
}

#[test]
fn an_abbreviated_option_counts_as_the_whole_one() {
    for line in ["#SBATCH --arr=1-3", "#SBATCH --depend=afterok:3"] {
        assert!(read(line).losses().is_err(), "{line}");
    }
    assert_eq!(
        read("#SBATCH --ntasks=2 --cpus-per-t=3 --mem=1G").mpi.size(),
        "6 cores, 1GiB a node"
    );
}

#[test]
fn a_job_fits_by_its_nodes_and_not_by_their_sum() {
    let nodes = [(Resources { cores: 4, memory: Size::gibibytes(8), gpus: 0 }, 2)];
    let fits = |lines| read(lines).mpi.fits(nodes);
    assert!(fits("#SBATCH -n 8") && fits("#SBATCH -N 2 -n 2 -c 3 --mem=8G"));
    for lines in [
        "#SBATCH -n 9",
        "#SBATCH -N 1 -n 5",
        "#SBATCH -N 3",
        "#SBATCH -c 5 -n 1",
        "#SBATCH -n 6 --mem-per-cpu=3G",
        "#SBATCH -n 1 --gres=gpu",
    ] {
        assert!(!fits(lines), "{lines}");
    }
}

proptest! {
    #[test]
    fn no_script_causes_a_panic(line in "#(PBS|SBATCH)( (-[lNtné]|--(mem|gres|time|nodes))[ =]?((select|nodes|walltime)=)?[0-9:,=gpé-]{0,12}){1,3}") {
        prop_assert!(Directives::read(&line).map_or_else(|error| error.0, |read| read.mpi.size()).len() > 1);
    }
}

#[test]
fn exported_variables_travel_or_are_refused() {
    let inherited = |line: &str| {
        let (script, mut env) = (format!("{line}\necho $STEPS $HOME"), Default::default());
        let own = |name: &str| ["STEPS", "HOME", "KEY"].contains(&name).then(|| "5".to_owned());
        Directives::read(&script)
            .unwrap()
            .inherit(&mut env, own)
            .map(|()| Vec::from_iter(env.into_keys()))
    };
    for line in ["#SBATCH --export=STEPS,UNSET", "#SBATCH --export=ALL,STEPS", "#PBS -v STEPS"] {
        assert_eq!(inherited(line).unwrap(), ["STEPS"]);
    }
    for line in ["#SBATCH --export=ALL", "#PBS -V"] {
        assert!(inherited(line).unwrap_err().0.contains("--env STEPS="));
    }
}
