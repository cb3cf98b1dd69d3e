# shellcheck shell=sh
# What the fleet tests add to the snapshot tests' helpers.

[ "$(ls /sys/class/net)" = lo ] || { echo "this machine must have no network" >&2 && exit 1; }
chmod +x shell.sh
shell_args="console=ttyS0 quiet panic=-1 swiotlb=noforce rdinit=/shell.sh"
export shell_args

api() { client api api "$@"; }

# Prints what a command in the guest prints.
in_guest() {
    answers=$(grep -c '^end of answer' console || true)
    type_in "echo start of answer $answers.; { $*; } 2>&1; printf '\\nend of answer\\n'"
    await $((answers + 1)) '^end of answer'
    tr -d '\r' <console | sed "1,/start of answer $answers\\./d; /^end of answer/,\$d; /anonymous-instance/d"
}

expect() {
    wanted=$1
    shift
    found=$(in_guest "$@")
    [ "$found" = "$wanted" ] || fail "'$*' gives '$found', and not '$wanted'"
}

diff_snapshot() {
    mkdir -p "$1"
    api PUT /snapshot/create "{\"snapshot_type\": \"Diff\",
        \"snapshot_path\": \"$1/state\", \"mem_file_path\": \"$1/memory\"}"
}

# The paused VM's full snapshot must equal the memory file $1.
compare_with_full() {
    mkdir -p full
    snapshot full
    client compare "$1" full/memory || fail "$1 differs from a full snapshot"
    rm full/memory
}

# The arguments are the state file, the memory file and further fields of the request.
load_lazily() {
    rm -f pager listening
    nestvm-agent serve-pages pager "$2" >listening &
    pager=$!
    until [ -s listening ]; do kill -0 "$pager"; done
    api PUT /snapshot/load "{\"snapshot_path\": \"$1\", $3 \"resume_vm\": true,
        \"mem_backend\": {\"backend_type\": \"Uffd\", \"backend_path\": \"pager\"}}"
}
