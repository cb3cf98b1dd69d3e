# shellcheck shell=sh
# Restores an L2 for which no interrupt is pending, so that KVM's first entry is straight into it.

# shellcheck disable=SC2034 # await, in host.sh, reads it.
patience=10
client hypervisor-image >hypervisor
cat >vm.json <<END
{"boot-source": {"kernel_image_path": "hypervisor", "boot_args": "console=ttyS0"},
 "machine-config": {"vcpu_count": 1, "mem_size_mib": 8}, "nested": {"el2": true}}
END
mkdir first

start_vmm --config-file vm.json
await 2 '^L2'
set_state Paused
snapshot first
kill_vmm

start_vmm
load first '"resume_vm": true,'
await 2 '^L2'
check_health
