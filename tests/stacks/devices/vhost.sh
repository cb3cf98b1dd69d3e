# shellcheck shell=sh
# Prints what comes of sending through vhost, as `driver.sh` says it, one case on each line.

initrd_with shell.sh driver.sh >initrd
cat >vm.json <<END
{"boot-source": {"kernel_image_path": "Image", "initrd_path": "initrd", "boot_args": "${shell_args:?}"},
 "machine-config": {"vcpu_count": 1, "mem_size_mib": 96, "track_dirty_pages": true},
 "network-interfaces": [{"iface_id": "a", "host_dev_name": "tap0", "vhost": true, "lendable": true}],
 "vsock": {"guest_cid": 3, "vhost": true}, "metrics": {"metrics_path": "metrics"}}
END
start_vmm --config-file vm.json --enable-pci
await 1 '^ready'
type_in '. /driver.sh'
try() { echo "$1: $(in_guest "$2")"; }

try 'a writable frame' 'take 0 0x50200000; start; send 2'
try 'a frame after a reset' 'start; send 0'
try 'a frame under a loan' 'lend 0x80000000; start; send 0'
try 'under a loan at a high address' 'lend 0x8000000000000; start; send 0'
try 'under the next loan' 'lend 0x80000000; start; send 0'
try 'a packet' 'take 1 0x50010000; start; send 0'
try 'a packet on a ring that is off' 'start; turn_sending_off; send 0'
try 'a writable packet' 'start; send 2'

api PUT /actions '{"action_type": "FlushMetrics"}'
echo "lines of metrics that count frames: $(grep -c packets_count metrics)"
echo "warnings: $(grep -c 'stops: ' console)"
kill_vmm
