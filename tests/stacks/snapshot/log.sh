# shellcheck shell=sh
# Prints how often L2 has had to fault its one page of code in again: after a pause, and after
# each of two diffs. Write protection alone would leave that page mapped.

client hypervisor-image >hypervisor
cat >vm.json <<END
{"boot-source": {"kernel_image_path": "hypervisor", "boot_args": "console=ttyS0"},
 "machine-config": {"vcpu_count": 1, "mem_size_mib": 8, "track_dirty_pages": true},
 "nested": {"el2": true, "stats_uds_path": "stats"}}
END

fetch_faults() { client unix-connect stats </dev/null | grep -o '"IABT_LOW":[0-9]*' | cut -d: -f2; }
take_diff() {
    client api api PUT /snapshot/create \
        '{"snapshot_type": "Diff", "snapshot_path": "state", "mem_file_path": "memory"}'
}

start_vmm --config-file vm.json
await 2 '^L2'
for action in true take_diff take_diff; do
    set_state Paused
    before=$(fetch_faults)
    $action
    lines=$(grep -c '^L2' console)
    set_state Resumed
    await $((lines + 2)) '^L2'
    echo $(($(fetch_faults) - before))
done
stat -c %a state memory stats
kill_vmm
