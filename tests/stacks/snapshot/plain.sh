# shellcheck shell=sh
# Snapshots a two-vCPU EL1 guest on MMIO, and prints the errors and replies that it meets.

cat >vm.json <<END
{"boot-source": {"kernel_image_path": "Image", "initrd_path": "initrd",
   "boot_args": "console=ttyS0 quiet panic=-1 swiotlb=noforce rdinit=/guest.sh level=1"},
 "machine-config": {"vcpu_count": 2, "mem_size_mib": 64},
 "drives": [{"drive_id": "d", "path_on_host": "disk", "is_root_device": false}],
 "vsock": {"guest_cid": 3, "uds_path": "vsock"}, "entropy": {}}
END
initrd_with >initrd
truncate -s 1M disk
mkdir saved
mount -t tmpfs none saved

start_vmm --config-file vm.json
await_checks L1
type_in 'client vsock-echo 7 & { client vsock-connect 8 </dev/null; echo "stream" ended; } &'
type_in 'date -s 2040-01-01 && hwclock -w'
mkfifo stream
client unix-listen vsock_8 <>stream >/dev/null 2>&1 &
echo "stream open" >stream
await 1 'stream open'
await 1 'Jan  1 .* 2040'
await_checks L1
! snapshot saved 2>/dev/null || fail "a running VM was snapshotted"
set_state Paused
snapshot saved
! grep -q 'stream ended' console || fail "the stream ended early"

# As in a jail, whose files are mounts or hard links.
mkdir host
mount -t tmpfs none host
mkdir host/jail
touch host/state host/memory host/jail/memory
ln host/state host/jail/state
mount -o bind host/memory host/jail/memory
snapshot host/jail

# Two clones, from those files' outside names, while their parent has the disk.
cp disk disk-then
for clone in one two; do
    mkdir $clone
    (
        cd $clone || exit
        ln -s ../disk disk
        cp ../disk copy
        start_vmm
        echo "${vmm:?}" >>../clones
        load ../host '"resume_vm": false,'
        ! set_state Resumed 2>/dev/null || fail "a clone ran on its parent's disk"
        client api api PATCH /drives/d '{"drive_id": "d", "path_on_host": "copy"}'
        set_state Resumed
        await_checks L1
        check_health
        ! cmp -s disk copy || fail "a clone has not written to its copy"
    )
done
xargs kill <clones
cmp disk disk-then || fail "a clone has written to its parent's disk"
kill_vmm

start_vmm
load saved '"resume_vm": true, "vsock_override": {"uds_path": "vsock2"},'
grep -q saved/memory "/proc/$vmm/maps" || fail "the memory is not mapped from the file"
await 1 'stream ended'
echo "the listener survived" | client guest-connect vsock2 7
await_checks L1

# Over the file that backs this very VM: first without room, then with.
set_state Paused
before=$(stat -c '%n %i %s' saved/*; md5sum saved/state)
mount -o "remount,size=$(($(du -sk saved | cut -f1) + 1024))k" saved
! snapshot saved 2>/dev/null || fail "a snapshot fitted a full disk"
[ "$(stat -c '%n %i %s' saved/*; md5sum saved/state)" = "$before" ] || fail "the old files changed"
mount -o remount,size=200m saved
snapshot saved
cp disk disk-then
set_state Resumed
await_checks L1
kill_vmm

# On the socket that the first VMM left when it was killed.
mv disk-then disk
start_vmm
load saved '"resume_vm": true, "huge_pages": "Transparent",'
await_checks L1
# shellcheck disable=SC2016 # The guest expands these.
type_in 'echo "year $(hwclock -r | grep -o 20..), $(nproc) CPUs, $(head -c 9 /dev/hwrng | wc -c) bytes"'
await 1 'year 2040, 2 CPUs, 9 bytes'
type_in 'poweroff -f'
wait "$vmm"
nestvm-vmm --describe-snapshot saved/state
nestvm-vmm --snapshot-version
