# shellcheck shell=sh
# What the snapshot tests do at L0. Each VMM has a console that starts empty.

# Writes the initramfs, plus these files of the current directory, to standard output.
initrd_with() {
    mkdir -p bin
    cp /bin/client bin/
    chmod +x guest.sh
    cat initramfs
    printf '%s\n' bin/client guest.sh "$@" | cpio -o -H newc 2>/dev/null
}

start_vmm() {
    rm -f api keyboard
    mkfifo keyboard
    : >console
    nestvm-vmm --api-sock api "$@" <keyboard >>console 2>&1 &
    vmm=$!
    exec 3>keyboard
    until [ -S api ]; do kill -0 "$vmm"; done
}

fail() {
    echo "$*; the console ends with:" >&2
    tail -n 40 console >&2
    exit 1
}

check_health() {
    ! grep -qE 'BROKEN|WARNING|BUG|stall' console || fail "the guest is not well"
    ! dmesg | grep -A 30 -E 'WARNING|BUG' >&2 || fail "L0's kernel has warned"
}

kill_vmm() {
    check_health
    kill -9 "$vmm"
    wait "$vmm" 2>/dev/null || true
}

# Waits until COUNT lines of the console match PATTERN.
await() {
    for _ in $(seq "${patience:-300}"); do
        [ "$(grep -c "$2" console)" -lt "$1" ] || return 0
        if grep -q BROKEN console || ! kill -0 "$vmm"; then break; fi
        sleep 0.1
    done
    fail "no $1 lines with '$2'"
}

# Waits for news from each check of these levels.
await_checks() {
    for name in "$@"; do
        fp=$(grep -c "$name fp" console || true)
        io=$(grep -c "$name io" console || true)
        await $((fp + 1)) "$name fp"
        await $((io + 2)) "$name io"
    done
}

type_in() { echo "$*" >&3; }
set_state() { client api api PATCH /vm "{\"state\": \"$1\"}"; }

snapshot() {
    client api api PUT /snapshot/create "{\"snapshot_path\": \"$1/state\", \"mem_file_path\": \"$1/memory\"}"
}

# The second argument has further fields of the request.
load() {
    client api api PUT /snapshot/load "{\"snapshot_path\": \"$1/state\", $2
        \"mem_backend\": {\"backend_type\": \"File\", \"backend_path\": \"$1/memory\"}}"
}

state_json() { tail -c +25 "$1/state" | head -c -4 | gunzip; }
