# shellcheck shell=sh
# eth0 and eth1 have the metadata, the second with vhost. eth2 has none, and reaches a decoy.

mkdir -p site/latest
echo decoy >site/latest/name
head -c 300000 /dev/urandom >site/large
large=$(md5sum <site/large)
ip address add 169.254.169.254/32 dev lo
httpd -h site
for n in 0 1 2; do
    tunctl -t tap$n >/dev/null
    ip address add 10.0.$n.1/24 dev tap$n
    ip link set tap$n up
done

cat >metadata.sh <<'END'
ask() { printf '%s HTTP/1.0\r\n%s\r\n\r\n' "$1" "$2" | nc -w 20 169.254.169.254 80; }
body() { ask "$@" | sed '1,/^\r$/d'; }
renew() { token=$(body 'PUT /latest/api/token' 'X-metadata-token-ttl-seconds: 600'); }
get() { body "GET /latest/$1" "X-metadata-token: $token"; }
status() { ask 'GET /latest/name' "X-metadata-token: $token" | head -n 1 | cut -c 10-12; }
through() { ip route replace 169.254.169.254 "$@"; }
for n in 0 1 2; do
    ip address add 10.0.$n.2/24 dev eth$n
    ip link set eth$n up
done
END
initrd_with shell.sh metadata.sh >initrd
cat >vm.json <<END
{"boot-source": {"kernel_image_path": "Image", "initrd_path": "initrd", "boot_args": "${shell_args:?}"},
 "machine-config": {"vcpu_count": 1, "mem_size_mib": 128, "huge_pages": "Transparent"},
 "network-interfaces": [{"iface_id": "a", "host_dev_name": "tap0"},
   {"iface_id": "b", "host_dev_name": "tap1", "vhost": true}, {"iface_id": "c", "host_dev_name": "tap2"}],
 "mmds-config": {"network_interfaces": ["a", "b"], "version": "V2"}}
END
text=$(seq 8000 | tr '\n' ' ')
echo "{\"latest\": {\"name\": \"first\", \"text\": \"$text\"}}" >metadata.json

# By its own address, and by way of a gateway.
check_interfaces() {
    for route in 'dev eth0' 'via 10.0.0.1' 'dev eth1' 'via 10.0.1.1'; do
        expect "$1" "through $route; renew; get name"
    done
    for n in 0 1; do
        expect "$large" "wget -qO- 10.0.$n.1/large | md5sum"
    done
}

for transport in '' --enable-pci; do
    start_vmm --config-file vm.json --metadata metadata.json --boot-timer $transport
    await 1 ready
    expect 401 '. /metadata.sh; through dev eth0; status'
    check_interfaces first
    expect "$(printf %s "$text" | md5sum)" 'get text | md5sum'
    api PATCH /mmds '{"latest": {"name": "second"}}'
    expect second 'get name'
    expect decoy 'through dev eth2; get name; through dev eth0'
    [ -n "$transport" ] || kill_vmm
done
expect '' 'devmem 0x40000000 8 123'
grep Guest-boot-time console
expect 0 'dmesg | grep -c "virtual machine fork"'
mkdir saved
set_state Paused
snapshot saved
kill_vmm

for clone in one two; do
    start_vmm
    api PUT /mmds "{\"latest\": {\"name\": \"$clone\"}}"
    load saved '"resume_vm": true,'
    in_guest 'head -c 16 /dev/urandom | md5sum' >>random
    expect 1 'dmesg | grep -c "virtual machine fork"'
    expect 401 status
    check_interfaces $clone
    kill_vmm
done
[ "$(sort -u random | grep -c .)" = 2 ] || fail "the clones have the same random numbers"
echo "The guest's checks have passed"
