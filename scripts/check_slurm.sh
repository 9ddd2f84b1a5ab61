#!/usr/bin/env bash
# Checks `--executor slurm` on a real Slurm of one node, with generated data and a tiny untrained network.
# A plan and a batch of slides each run serially and then through Slurm, with one job ended on the way.
#
#   apt-get install --no-install-recommends slurm-wlm munge iproute2
#   sudo scripts/check_slurm.sh        # PYTHON names another interpreter than .venv's
#
# The cluster has network and process namespaces of its own: loopback is its only interface, it cannot meet a Slurm that
# the machine already runs, and none of its processes outlives this script. All its state is in one temporary folder.
set -euo pipefail

if [[ ${1:-} != --inside ]]; then
    [[ $EUID == 0 ]] || { echo "Run this as root: slurmd needs it." >&2; exit 2; }
    for program in slurmctld slurmd sbatch munged mungekey ip ss unshare; do
        command -v "$program" > /dev/null || { echo "$program is missing. See the top of $0." >&2; exit 2; }
    done
    state=$(mktemp -d)
    trap 'rm -rf "$state"' EXIT
    unshare --net --uts --pid --mount-proc --kill-child bash "$0" --inside "$state"
    exit
fi

project=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$project/.venv/bin/python}
state=$2
cd "$state"
export SLURM_CONF=$state/slurm.conf OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1

fail() { echo "FAILED: $1" >&2; tail -n 20 ./*.log >&2; exit 1; }

# Try a command until it succeeds, for at most five minutes.
await() {
    local deadline=$((SECONDS + 300))
    until "$@"; do
        ((SECONDS < deadline)) || fail "waited in vain for: $*"
        sleep 0.05
    done
}

start_cluster() {
    hostname localhost
    ip link set lo up
    # Slurm resolves names with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the only address.
    ip address add 127.0.0.2/8 dev lo
    chmod 755 .  # munged insists that its socket can be reached
    mkdir -m 700 private controller node
    mungekey --create --keyfile private/munge.key
    munged --foreground --key-file private/munge.key --socket "$state/munge.socket" \
        --pid-file "$state/private/munge.pid" --seed-file "$state/private/munge.seed" 2> munge.log &
    await test -S munge.socket
    cat > slurm.conf <<EOF
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$state/munge.socket
SlurmUser=root
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=check Nodes=localhost Default=YES
EOF
    slurmctld -D > controller.log 2>&1 &
    slurmd -D > node.log 2>&1 &
    await node_is_idle
    echo "$(sinfo --version) listens on: $(ss --no-header --listening --tcp --numeric | awk '{print $4}' | sort | xargs)"
}

node_is_idle() { [[ $(sinfo --noheader --format=%t 2> /dev/null) == idle ]]; }

make_data() {
    FEWPATCH_CACHE=$state/cache-data PYTHONPATH=$project/tests/support "$python" - <<'EOF'
from pathlib import Path

import made_slides
import tiny

tiny.trained_model(Path())
for seed in range(6):
    made_slides.write_slide(Path(f"slides/{seed}.tif"), made_slides.picture(cell=384, seed=seed), tile=256)

# Some labels are wrong, so that the runs' scores differ and a mix-up would show.
_, sheet = tiny.write_patches(Path("patches"), per_class=24, seed=1)
sheet.write_text(sheet.read_text("utf-8").replace("1.png,pink", "1.png,pale"), "utf-8")
EOF
    cat > plan.toml <<'EOF'
data = "patches.csv"
mpp = 0.5
budgets = [2, 6]
folds = 3
changes = { init = "random", encoder = { backbone = "test_resnet", input_px = [16, 64] } }

[[methods]]
name = "quick"
EOF
}

# Item 2 is the second of the first of two jobs. That job has then finished one item, and has more to do.
second_item_begun() { compgen -G "$1/.fewpatch-jobs-*/2.begun" > /dev/null; }

# check NAME SCANCEL_OPTIONS ARGUMENTS...: run fewpatch both ways, and end a job of the second run with scancel.
check() {
    local name=$1 ending=$2 job
    shift 2
    FEWPATCH_CACHE=$state/cache-serial "$python" -m fewpatch "$@" -o "$name-serial" --device cpu > "$name-serial.log" 2>&1 ||
        fail "the serial $name run"
    FEWPATCH_CACHE=$state/cache-slurm "$python" -m fewpatch "$@" -o "$name-slurm" --device cpu \
        --executor slurm --jobs 2 --slurm cpus-per-task=1 --slurm time=10 > "$name-slurm.log" 2>&1 &
    await second_item_begun "$name-slurm"
    job=$(squeue --noheader --array --format=%i | grep '_0$')
    # shellcheck disable=SC2086
    scancel $ending "$job"
    echo "$name: ran scancel${ending:+ $ending} $job"
    wait $! || fail "the $name run on Slurm"
    grep "job $job ended early" "$name-slurm.log" || fail "job $job was not lost, so no retry was checked"
    [[ -z $(squeue --noheader) ]] || fail "jobs are left in the queue"
    [[ -z $(find "$name-slurm" -name '.fewpatch-jobs-*') ]] || fail "a job folder is left"
}

# same NAME FILES...: these files of the serial run, byte for byte.
same() {
    local name=$1 file
    shift
    for file in "$@"; do
        cmp "$file" "$name-slurm/${file#*/}" || fail "$file differs"
    done
    echo "$name: all $# files compared are the same as the serial run's"
}

start_cluster
make_data
check compare "" compare plan.toml
same compare compare-serial/{results,summary}.csv
check predict "--full --signal=KILL" predict model.safetensors slides
same predict predict-serial/slides.csv predict-serial/*/{tiles.csv,heatmap.png,tiles.geojson,regions.geojson}
echo "Slurm's jobs: $(squeue --noheader --array --states=all --sort=i --format=%i=%T | xargs)"
scontrol shutdown
echo "Passed."
