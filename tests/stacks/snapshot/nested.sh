# shellcheck shell=sh
# Prints the state of an L1 caught running its L2, and the state of its restored copy.

config() {
    cat <<END
{"boot-source": {"kernel_image_path": "Image", "initrd_path": "initrd$1", "boot_args":
   "console=ttyS0 quiet panic=-1 swiotlb=noforce kvm-arm.mode=nested rdinit=/guest.sh level=$1"},
 "machine-config": {"vcpu_count": 1, "mem_size_mib": $2, "huge_pages": "Transparent"},
 "drives": [{"drive_id": "d", "path_on_host": "disk", "is_root_device": false}],
 "nested": {"el2": $3, "sve_vl": 256, "pointer_auth": true}}
END
}

register() { state_json first | grep -o "\[$(($1)),\[[0-9]*" | cut -d[ -f3; }

# Below EL2, with HCR_EL2.TGE clear.
caught_in_l2() {
    [ $(($(register 0x6030000000100042) & 8)) = 0 ] &&
        [ $(($(register 0x603000000013e088) >> 27 & 1)) = 0 ]
}

config 2 64 false >inner.json
initrd_with >initrd2
config 1 256 true >outer.json
initrd_with inner.json initrd2 Image >initrd1
truncate -s 1M disk
mkdir first second

start_vmm --config-file outer.json --enable-pci
await 2 'holds vectors of .256, 128. bits'
await_checks L1 L2
for _ in $(seq 40); do
    set_state Paused
    snapshot first
    caught_in_l2 && break
    set_state Resumed
    sleep 0.03
done
caught_in_l2 || fail "L2 was never caught running"
kill_vmm
# Longer than the step that `client churn` allows a clock.
sleep 5

start_vmm
load first
snapshot second
! grep -q first/memory "/proc/${vmm:?}/maps" || fail "an EL2 guest's memory is mapped from the file"
set_state Resumed
await_checks L1 L2
await_checks L1 L2
check_health
state_json first
state_json second
