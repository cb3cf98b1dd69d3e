# shellcheck shell=sh
# Prints the error of each command that meets a full disk.

export NESTVM_BUSYBOX=/bin/busybox
mkdir full
mount -t tmpfs -o size=4k none full
echo kept >full/old

fails() {
    status=0
    "$@" </dev/null >/dev/null 2>errors || status=$?
    left=$(find full /tmp -type f -size +0 ! -name old; pidof nestvm-vmm || true)
    if [ "$status $left $(cat full/old)" != "125  kept" ]; then
        echo "$* exited $status, and left: $left" | cat - errors >&2
        exit 1
    fi
    tail -n 1 errors
}

fails env NESTVM_CACHE=/root/full/cache nestvm run --kernel Image -- true
fails nestvm measure --kernel Image --depth 1 --workload mmio --ops 10 --out full/old
fails nestvm report results.json --html full/old
fails nestvm run --kernel Image --copy-out /bin/busybox:full/old -- true
