#!/bin/sh
# Stands in for Slurm's srun in a unit. The real one would submit a new job, to which the scavenger
# would then give its nodes. This runs the one task where the unit already is.

refuse() {
    echo "srun: $1; a Gleaner unit runs one task on its own cores." \
        "For several ranks, set \`needs.cores\` and use mpirun, or submit an MPI job" >&2
    exit 1
}

tasks=${SLURM_NTASKS:-1}
while [ $# -gt 0 ]; do
    case $1 in
    --) shift && break ;;
    --exact | --exclusive | --overlap | --unbuffered | --quiet | --verbose | -[uQv] | -K* | \
        --kill-on-bad-exit*)
        shift && continue ;;
    --*=*) name=${1%%=*} value=${1#*=} ;;
    -[!-]?*) value=${1#-?} && name=${1%"$value"} ;;
    -*) name=$1 value=${2-} && [ $# -gt 1 ] && shift ;;
    *) break ;;
    esac
    shift
    case $name in
    -n | --ntasks | -N | --nodes | --ntasks-per-node)
        [ "$value" = 1 ] || refuse "$name $value asks for more than one"
        case $name in -n | --ntasks*) tasks=1 ;; esac ;;
    # The unit has its place, its share and its time already.
    -c | --cpus-per-task | --cpu[-_]bind | --mem | --mem-per-cpu | --gres | -G | --gpus | \
        --gpus-per-task | --gpu-bind | --hint | --threads-per-core | -m | --distribution | --mpi | \
        -t | --time | -J | --job-name | -p | --partition | -A | --account | -q | --qos) ;;
    --export) [ "$value" = ALL ] || refuse "--export=$value is not supported" ;;
    *) refuse "$name is not supported" ;;
    esac
done
[ $# -gt 0 ] || refuse "no program is named"
[ "$tasks" = 1 ] || refuse "with no -n1 it would start the script's $tasks tasks"

export SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1
# Like the real one, it also finds a program in the current folder.
case $1 in
*/*) ;;
*) command -v -- "$1" >/dev/null || { program=./$1 && shift && set -- "$program" "$@"; } ;;
esac
exec "$@"
