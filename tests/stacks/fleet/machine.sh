# shellcheck shell=sh
# shellcheck disable=SC2016 # The guest expands these.
# A guest on reserved huge pages, on a host that seems to have a server's caches.

caches=/sys/devices/system/cpu/cpu0/cache
mount -t tmpfs none $caches
describe_cache() {
    mkdir "$caches/index$1"
    echo "$2" >"$caches/index$1/level"
    echo "$3" >"$caches/index$1/type"
    echo "$4" >"$caches/index$1/size"
    echo "$5" >"$caches/index$1/shared_cpu_map"
}
describe_cache 0 1 Data 64K 01
describe_cache 1 1 Instruction 32K 01
describe_cache 2 2 Unified 1024K 01
describe_cache 3 3 Unified 32768K ff

pool=/sys/kernel/mm/hugepages/hugepages-2048kB
echo 128 >$pool/nr_hugepages
truncate -s 2M image
losetup -f image
initrd_with shell.sh >initrd
# SVE, and no SHA-1.
echo '{"vcpu_features": [{"index": 0, "bitmap": "0b1xxxx"}],
       "reg_modifiers": [{"addr": "0x603000000013c030", "bitmap": "0b0000_xxxx_xxxx"}]}' >template.json
cat >vm.json <<END
{"boot-source": {"kernel_image_path": "Image", "initrd_path": "initrd", "boot_args": "${shell_args:?}"},
 "machine-config": {"vcpu_count": 2, "mem_size_mib": 256, "huge_pages": "2M"},
 "drives": [{"drive_id": "d", "path_on_host": "/dev/loop0", "is_root_device": false,
             "io_engine": "Async", "direct": true, "cache_type": "Writeback"}],
 "balloon": {"amount_mib": 0, "deflate_on_oom": false},
 "cpu-config": "template.json", "nested": {"pmu": true}}
END

check_processors() {
    expect sve "grep -m 1 Features /proc/cpuinfo | tr ' ' '\\n' | grep -x 'sve\\|sha1'"
    [ "$(in_guest 'client count-cycles')" -gt 1000 ] || fail "the PMU counts nothing"
    # A busy host takes time from a busy vCPU.
    stolen() { in_guest "awk '/^cpu / { print \$9 }' /proc/stat"; }
    before=$(stolen)
    for mask in 1 2; do
        taskset $mask timeout 1 yes >/dev/null &
    done
    in_guest 'timeout 1 yes >/dev/null' >/dev/null
    [ "$(stolen)" -gt "$before" ] || fail "no time was stolen"
}

free_pages() { echo $(($(cat $pool/free_hugepages) - $(cat $pool/resv_hugepages))); }

check_balloon() {
    expect '' 'dd if=/dev/zero of=/fill bs=1M count=60 2>/dev/null; rm /fill'
    before=$(free_pages)
    api PATCH /balloon '{"amount_mib": 180}'
    for _ in $(seq 300); do
        [ "$(free_pages)" -lt $((before + 10)) ] || break
        sleep 0.1
    done
    [ "$(free_pages)" -ge $((before + 10)) ] || fail "the balloon has freed no huge pages"
    # A snapshot must not take them back.
    set_state Paused
    before=$(free_pages)
    snapshot saved
    [ "$1" = lazy ] || [ "$(free_pages)" = "$before" ] || fail "the snapshot has taken huge pages"
    set_state Resumed
    api PATCH /balloon '{"amount_mib": 0}'
    expect '' 'until [ "$(awk "/MemFree/ { print \$2 }" /proc/meminfo)" -gt 150000 ]; do sleep 0.2; done'
}

start_vmm --config-file vm.json --enable-pci
await 1 ready
grep -h fc_vcpu "/proc/${vmm:?}/task/"*/comm
check_processors
expect '64K 1 32K 1 1024K 1 32768K 0-1' \
    'cd /sys/devices/system/cpu/cpu1/cache; for each in index?; do cat $each/size $each/shared_cpu_list; done | xargs; cd /'
sum=$(in_guest 'head -c 2097152 /dev/urandom >/data; dd if=/data of=/dev/vda bs=64k conv=fsync 2>/dev/null; md5sum </data')
[ "$sum" = "$(md5sum <image)" ] || fail "the drive has other data than the guest wrote"
expect "$sum" 'md5sum </dev/vda'
mkdir saved
check_balloon own
set_state Paused
snapshot saved
kill_vmm

start_vmm
load_lazily saved/state saved/memory
check_processors
check_balloon lazy
expect "$sum" 'md5sum </data'
kill_vmm

# Through the API alone, with EL2 from the environment and the console in a file.
export NESTVM_ENABLE_NV2=1
start_vmm
api PUT /boot-source '{"kernel_image_path": "small-Image", "boot_args": "console=ttyS0 panic=-1"}'
api PUT /serial '{"serial_out_path": "redirected"}'
api PUT /cpu-config '{"kvm_capabilities": ["9999"]}'
! api PUT /actions '{"action_type": "InstanceStart"}' 2>/dev/null || fail "it has started"
api PUT /cpu-config '{"kvm_capabilities": ["170", "!9999"]}'
api PUT /actions '{"action_type": "InstanceStart"}'
wait "$vmm"
grep -q 'started at EL2' redirected || fail "the guest did not start at EL2"
! grep -q 'Linux version' console || fail "the console was not redirected"
