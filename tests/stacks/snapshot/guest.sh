#!/bin/sh
# Process 1 of a guest that is to be snapshotted. It keeps checking its registers, its disk and its
# clock, and says so on the console. The kernel's command line gives it $level.
export PATH=/bin
mount -t devtmpfs none /dev
mount -t proc none /proc
mount -t sysfs none /sys
echo madvise >/sys/kernel/mm/transparent_hugepage/enabled

keep() {
    "$@"
    echo "BROKEN: $* ended"
}

if [ -e /inner.json ]; then
    truncate -s 1M /disk
    keep nestvm-vmm --no-api --config-file /inner.json --enable-pci </dev/null &
    # With most of the time, L2 is soon caught running.
    renice -n 10 -p $$
    # Its boot would be slow beside the checks, so they wait for its first write.
    while cmp -s -n 8 /disk /dev/zero; do sleep 0.2; done
fi
keep client churn /dev/vda "L${level:?}" "${longest_step:-4}" &
keep nestvm-agent check-alone "$level" &
while read -r command; do
    eval "$command"
done
