# shellcheck shell=sh
# A stack of $depth levels, each of which keeps checking its registers, its disk and its clock.
# L1 also receives through vhost and through the VMM, and has a balloon.

mib=64 levels=
for level in $(seq "${depth:?}" -1 1); do
    inner=
    [ -z "$levels" ] || inner="inner.json initrd$((level + 1)) small-Image"
    # shellcheck disable=SC2086 # These are several names.
    initrd_with $inner >"initrd$level"
    own='' tracked=false el2=true
    [ -n "$levels" ] || el2=false
    if [ "$level" = 1 ]; then
        tracked=true
        own='"balloon": {"amount_mib": 0, "deflate_on_oom": true}, "entropy": {}, "network-interfaces": [
          {"iface_id": "a", "host_dev_name": "tap0"}, {"iface_id": "b", "host_dev_name": "tap1", "vhost": true}],'
    fi
    cat >inner.json <<END
{"boot-source": {"kernel_image_path": "small-Image", "initrd_path": "initrd$level", "boot_args":
   "console=ttyS0 quiet panic=-1 swiotlb=noforce kvm-arm.mode=nested rdinit=/guest.sh level=$level"},
 "machine-config": {"vcpu_count": 1, "mem_size_mib": $mib, "huge_pages": "Transparent",
   "track_dirty_pages": $tracked}, $own
 "drives": [{"drive_id": "d", "path_on_host": "disk", "is_root_device": false}],
 "nested": {"el2": $el2, "sve_vl": 256, "pointer_auth": true}}
END
    mib=$((mib + 192)) levels="L$level $levels"
done
mkdir site
head -c 2000000 /dev/urandom >site/large
httpd -h site
for n in 0 1; do
    tunctl -t tap$n >/dev/null
    ip address add 10.0.$n.1/24 dev tap$n
    ip link set tap$n up
done
truncate -s 1M disk

work() {
    for n in 0 1; do
        type_in "wget -qO- 10.0.$n.1/large | md5sum"
    done
    await $(($1 * 2)) "$(md5sum <site/large)"
    # shellcheck disable=SC2086 # These are several names.
    await_checks $levels
    set_state Paused
}

export patience=3000
start_vmm --config-file inner.json --enable-pci
await "$depth" 'holds vectors of .256, 128. bits'
for n in 0 1; do
    type_in "ip address add 10.0.$n.2/24 dev eth$n; ip link set eth$n up"
done
work 1
# The first diff of a guest is all of it.
diff_snapshot base

set_state Resumed
api PATCH /balloon '{"amount_mib": 16}'
work 2
# One that fails loses nothing.
mkdir small
mount -t tmpfs -o size=1m none small
! diff_snapshot small 2>/dev/null || fail "the diff was too small"
diff_snapshot first
set_state Resumed
work 3
! diff_snapshot base 2>/dev/null || fail "a diff was merged into a base that lacks the one before"
diff_snapshot second
used() { du -k "$1/memory" | cut -f 1; }
[ "$(used second)" -lt $(($(used base) / 2)) ] || fail "the diff is no smaller than the base"
cp base/memory unmerged
client merge-diff first/memory base/memory
client merge-diff second/memory base/memory
compare_with_full base/memory
kill_vmm

start_vmm
! api PUT /snapshot/load '{"snapshot_path": "second/state", "mem_file_path": "unmerged"}' 2>/dev/null ||
    fail "a base without its diffs has loaded"
wait "${vmm:?}" || true

start_vmm --end-report end
cp base/memory merged
load_lazily second/state base/memory '"track_dirty_pages": true,'
api PATCH /balloon '{"amount_mib": 32}'
work 1
set_state Resumed
work 2
# Onto a copy of what it was restored from.
mkdir third
mv merged third/memory
diff_snapshot third
check_health
kill "${pager:?}"
! wait "$vmm" || fail "the VMM has survived its handler"
cat end

# From the merged file, and without tracking.
start_vmm
load third '"resume_vm": true,'
work 1
diff_snapshot third
compare_with_full third/memory
kill_vmm

start_vmm
! api PUT /snapshot/load '{"snapshot_path": "second/state", "mem_file_path": "third/memory"}' 2>/dev/null ||
    fail "an old state has loaded with later memory"
check_health
