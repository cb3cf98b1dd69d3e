# shellcheck shell=sh
# Takes the samples, at L0 of `nestvm run --depth 0 --kernel 7.3-system`, with the test client at
# hand: a full snapshot of a guest that only spins, and a diff after a restore has given it a new
# generation ID. It has all that format 2 added.
set -e

# A branch to itself, a size of 4 KiB, and the magic.
{
    printf '\0\0\0\024' && head -c 13 /dev/zero
    printf '\020' && head -c 38 /dev/zero
    printf 'ARMd\0\0\0\0'
} >spin
truncate -s 1M disk
cat >vm.json <<END
{"boot-source": {"kernel_image_path": "spin", "boot_args": "console=ttyS0"},
 "machine-config": {"vcpu_count": 1, "mem_size_mib": 4, "track_dirty_pages": true},
 "drives": [{"drive_id": "d", "path_on_host": "disk", "is_root_device": false, "io_engine": "Async"}],
 "network-interfaces": [{"iface_id": "eth0", "host_dev_name": "tap0"}],
 "mmds-config": {"network_interfaces": ["eth0"], "version": "V2", "ipv4_address": "169.254.1.1"},
 "cpu-config": {"vcpu_features": [{"index": 0, "bitmap": "0b1xxxx"}]},
 "nested": {"el2": true, "pmu": true, "steal_time": true}}
END

take() {
    client api api PATCH /vm '{"state": "Paused"}'
    client api api PUT /snapshot/create \
        "{\"snapshot_type\": \"$2\", \"snapshot_path\": \"$1.state\", \"mem_file_path\": \"$1.memory\"}"
    kill $!
    wait $! || true
    for part in state memory; do gzip -9 <"$1.$part" >"samples/$1.$part.gz"; done
}

mkdir samples
nestvm-vmm --api-sock api --config-file vm.json --enable-pci </dev/null >console &
take full Full
nestvm-vmm --api-sock api </dev/null >console &
client api api PUT /snapshot/load \
    '{"snapshot_path": "full.state", "mem_file_path": "full.memory", "track_dirty_pages": true, "resume_vm": true}'
take diff Diff
