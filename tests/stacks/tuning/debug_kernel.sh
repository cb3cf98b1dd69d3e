# shellcheck shell=sh
# An L1 with two vCPUs runs an L2 on its lent drives. It is saved, saved again as a diff and
# restored. Then each level says what its kernel's checks have found. L2 runs no KVM, so it has the
# ordinary kernel, which is several times as fast.

cat >verdict <<'END'
marks='WARNING: |BUG: |INFO: '
dmesg | grep -A 150 -E "$marks"
echo "$1 has $(dmesg | grep -c -E "$marks") warnings, taint $(cat /proc/sys/kernel/tainted)," \
    "debug_locks $(awk '$1 == "debug_locks:" { print $2 }' /proc/lockdep_stats 2>/dev/null || echo none)"
END

# The arguments are the level, its init, its vCPUs, its MiB, whether it is a hypervisor, and its kernel.
# Under KASAN, a snapshot pauses it for seconds.
machine() {
    cat <<END
 "boot-source": {"kernel_image_path": "$6", "initrd_path": "initrd$1", "boot_args":
   "console=ttyS0 loglevel=5 panic=-1 swiotlb=noforce kvm-arm.mode=nested rdinit=/$2 level=$1 longest_step=60"},
 "machine-config": {"vcpu_count": $3, "mem_size_mib": $4, "huge_pages": "Transparent",
   "track_dirty_pages": $5},
 "nested": {"el2": $5, "sve_vl": 256, "pointer_auth": true}
END
}

cat >inner.json <<END
{$(machine 2 guest.sh 1 96 false ordinary), "borrowed-devices": [{"device_id": "d", "path_on_host": "lent0"}]}
END
# lender.sh takes three drives from their driver.
drive='"is_root_device": false, "lendable": true'
cat >outer.json <<END
{$(machine 1 lender.sh 2 384 true debug), "drives": [{"drive_id": "d", "path_on_host": "disk0", $drive},
  {"drive_id": "e", "path_on_host": "disk1", $drive}, {"drive_id": "f", "path_on_host": "disk2", $drive}]}
END
chmod +x lender.sh
initrd_with verdict >initrd2
initrd_with verdict lender.sh inner.json initrd2 ordinary >initrd1
truncate -s 1M disk0 disk1 disk2
mkdir saved

# The usual check shows too little of a report.
end_vmm() {
    grep -A 150 -E 'WARNING: |BUG: |INFO: ' console >&2 || true
    kill_vmm
}

export patience=3000
start_vmm --config-file outer.json --enable-pci
await_checks L2
echo saving >&2
set_state Paused
snapshot saved
set_state Resumed
await_checks L2
set_state Paused
client api api PUT /snapshot/create \
    '{"snapshot_type": "Diff", "snapshot_path": "saved/state", "mem_file_path": "saved/memory"}'
end_vmm

echo restoring >&2
start_vmm
load saved '"resume_vm": true,'
await_checks L2
echo 'asking for verdicts' >&2
# L2's checks would break into L1's line.
type_in 'at_l2 kill -STOP -1'
type_in 'at_l2 sh /verdict L2'
await 1 '^L2 has .*debug_locks.*[[:cntrl:]]'
type_in 'sh /verdict L1'
await 1 '^L1 has .*debug_locks.*[[:cntrl:]]'
tr -d '\r' <console | grep '^L. has .*debug_locks'
# Tearing the VM down takes locks too.
end_vmm
sh verdict L0
