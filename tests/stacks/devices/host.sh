# shellcheck shell=sh disable=SC2016 # Quoted commands are for the guest, or for later.
# Boots a guest that has every device, and prints what it sees, one named fact on each line.
# The arguments are passed to the VMM.
set -e

api() { client api api.sock "$@"; }
guest() { echo "$1" | client guest-connect vsock 1; }
fact() { echo "$1 $(echo "$2" | tr '\n' ' ')"; }
resident_mib() { awk '/RssAnon/ { print int($2 / 1024) }' "/proc/$vmm/status"; }
balloon() { api GET /balloon/statistics | sed -n "s/.*\"$1\": *\([0-9]*\).*/\1/p"; }

await() {
    for _ in $(seq 300); do
        if eval "$1"; then return; fi
        sleep 0.2
    done
    echo "this never came true: $1" >&2
    return 1
}

start_vmm() {
    rm -f api.sock vsock
    nestvm-vmm --api-sock api.sock "$@" </dev/null >&2 &
    vmm=$!
}

stop_vmm() {
    kill "$vmm"
    wait "$vmm" || true
}

# The addresses are fixed, so that a restored guest's ARP cache stays true.
configure_taps() {
    for link in 0 1 2; do
        ifconfig "tap$link" hw ether "06:00:0a:00:0$link:01"
        ip address add "10.0.$link.1/24" dev "tap$link"
        ip link set "tap$link" up
    done
}

# Only segmentation offload can take this past the MTU.
mean_frame() {
    statistics=/sys/class/net/tap0/statistics
    echo $(($(cat "$statistics/$1_bytes") / $(cat "$statistics/$1_packets")))
}

inventory() {
    fact kinds "$(guest 'cat /sys/bus/virtio/devices/*/device')"
    fact transport "$(guest 'readlink /sys/bus/virtio/devices/virtio0')"
    fact command_line "$(guest 'cat /proc/cmdline')"
    fact link "$(guest 'cat /sys/class/net/eth1/address /sys/class/net/eth1/mtu')"
    fact random "$(guest 'head -c 4096 /dev/hwrng | gzip | wc -c')"
}

drives() {
    for name in vda vdb; do
        fact $name "$(guest "cd /sys/block/$name; cat serial; echo; cat ro queue/write_cache")"
    done
    guest 'echo written | quiet_dd of=/dev/vda conv=fsync'
    fact root_holds "$(head -n 1 root.img)"
    fact flushes "$(guest 'cat /sys/block/vda/stat' | awk '{ print $16 }')"

    echo replaced >new.img
    truncate -s 3M new.img
    api PATCH /drives/root '{"drive_id": "root", "path_on_host": "new.img"}'
    await '[ "$(guest "cat /sys/block/vda/size")" = 6144 ]'
    fact new_root_holds "$(guest 'quiet_dd if=/dev/vda iflag=direct bs=4k count=1 | head -n 1')"
}

# What went in by the network comes out by vsock, and the other way round.
transfers() {
    client unix-listen vsock_2 </dev/null >by_vsock &
    vsock_sink=$!
    nc -l -p 2 -e dd status=none of=by_network bs=64k &
    network_sink=$!
    guest 'nc 10.0.0.1 1 -e dd status=none of=from_network bs=64k'
    guest 'client vsock-connect 2 <from_network'
    fact frame_to_guest "$(mean_frame tx)"

    client guest-connect vsock 2 <data &
    guest 'client vsock-listen 2 </dev/null >from_vsock'
    guest 'nc 10.0.0.1 2 -e cat from_vsock'
    wait $vsock_sink $network_sink
    fact frame_from_guest "$(mean_frame rx)"
}

# Both ways through the kernel, over more frames than a ring holds.
vhost() {
    guest 'nc 10.0.2.1 5 -e dd status=none of=via_vhost bs=64k'
    nc -l -p 6 -e dd status=none of=by_vhost bs=64k &
    sink=$!
    guest 'nc 10.0.2.1 6 -e cat via_vhost; rm via_vhost'
    wait $sink
    fact vhost "$(cmp some_data by_vhost && rm by_vhost && echo intact)"
}

memory() {
    # Pages are reported in blocks, so not all 32 MiB come back.
    before=$(resident_mib)
    guest 'rm from_network from_vsock'
    await "[ \$(resident_mib) -le $((before - 16)) ]"
    fact resident_mib "$before $(resident_mib)"

    api PATCH /balloon '{"amount_mib": 80}'
    await '[ "$(balloon actual_mib)" = 80 ]'
    fact out_of_memory "$(guest 'fill_memory 40 && rm filler && echo survived')"
    fact left_in_balloon "$(balloon actual_mib)"
}

restore() {
    api PATCH /vm '{"state": "Paused"}'
    api PUT /snapshot/create '{"snapshot_path": "state", "mem_file_path": "memory"}'
    stop_vmm
    start_vmm "$@"
    api PUT /snapshot/load '{"snapshot_path": "state", "mem_file_path": "memory"}'
    configure_taps
    fact restored_balloon "$(balloon actual_mib)"
    api PATCH /vm '{"state": "Resumed"}'

    api PATCH /balloon '{"amount_mib": 0}'
    await '[ "$(balloon actual_mib)" = 0 ] && [ "$(balloon available_memory)" -gt 80000000 ]'
    fact restored_download "$(guest 'nc 10.0.0.1 3 -e sh -c "wc -c >count"; cat count')"
    fact restored_frame_to_guest "$(mean_frame tx)"
}

measure() { guest 'measure drive_bytes drive_requests entropy receive transmit'; }

echo guest.sh bin/client | tr ' ' '\n' | (cd / && cpio -o -H newc) >>initramfs
truncate -s 2M fixed.img root.img slow.img
nc -l -p 1 -e cat data &
head -c 2000000 data >some_data
nc -ll -p 5 -e cat some_data &
nc -ll -p 3 -e dd status=none if=/dev/zero bs=64k count=16 &
nc -ll -p 4 -e dd status=none of=/dev/null bs=64k count=16 iflag=fullblock &

start_vmm --config-file vm.json "$@"
await '[ -e /sys/class/net/tap2 ]'
configure_taps
inventory
drives
transfers
vhost
memory
api PATCH /drives/fixed '{"drive_id": "fixed",
    "rate_limiter": {"ops": {"size": 100, "refill_time": 1000}}}'
api PATCH /network-interfaces/fast '{"iface_id": "fast",
    "tx_rate_limiter": {"bandwidth": {"size": 262144, "refill_time": 1000}}}'
measure
measure
restore "$@"
vhost
measure
