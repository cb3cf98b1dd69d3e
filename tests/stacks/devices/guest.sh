# shellcheck shell=sh
# The guest's init. It runs one command for each connection to vsock port 1.
set -e
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for link in 0 1 2; do
    ip address add "10.0.$link.2/24" dev "eth$link"
    ip link set "eth$link" up
done

centiseconds() { cut -d' ' -f1 /proc/uptime | tr -d .; }
link_bytes() { cat "/sys/class/net/$1/statistics/$2_bytes"; }
quiet_dd() { dd status=none "$@"; }
fill_memory() { quiet_dd if=/dev/zero of=filler bs=1M count="$1"; }

# Each of these spends about four buckets of tokens, and prints how many.
drive_bytes() { quiet_dd if=/dev/vdc of=/dev/null iflag=direct bs=16k count=64 && echo 1048576; }
drive_requests() { quiet_dd if=/dev/vdb of=/dev/null iflag=direct bs=4k count=400 && echo 400; }
entropy() { quiet_dd if=/dev/hwrng bs=1k count=32 iflag=fullblock | wc -c; }
receive() {
    before=$(link_bytes eth1 rx)
    nc 10.0.1.1 3 -e sh -c 'cat >/dev/null'
    echo $(($(link_bytes eth1 rx) - before))
}
transmit() {
    before=$(link_bytes eth0 tx)
    nc 10.0.0.1 4 -e sh -c 'dd status=none if=/dev/zero bs=64k count=16; cat'
    echo $(($(link_bytes eth0 tx) - before))
}

# Runs the named loads side by side, from full buckets. Prints each one's tokens and time.
measure() {
    sleep 1
    for load; do
        (
            start=$(centiseconds)
            tokens=$($load)
            echo "$load $tokens $(($(centiseconds) - start))"
        ) &
    done
    wait
}

mkfifo reply
while :; do
    # shellcheck disable=SC2094 # The FIFO closes the loop.
    client vsock-listen 1 <reply | (read -r command && eval "$command") >reply || true
done
