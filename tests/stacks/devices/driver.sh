# shellcheck shell=sh
# A virtio driver that can make mistakes, for a guest's shell. Its memory is 64 KiB of the RAM
# that the guest's kernel is not told about.

memory=0x80100000
rings=0x4000
available=0x1000
used=0x2000
buffer=0x8000

# Takes the function in slot $1, whose BAR is at $2, from the kernel.
take() {
    echo "0000:00:0$1.0" >/sys/bus/pci/drivers/virtio-pci/unbind
    config=$((0x70000000 + ($1 << 15))) bar=$2 base=$memory
    master 1
}

master() { devmem $((config + 4)) 16 $((2 | $1 << 2)); }
put() { devmem $((bar + $1)) "$2" $(($3)); }

# Ends the last loan, and goes on as a guest whose RAM is at $1.
lend() {
    master 0
    master 1
    base=$1
    put 0x80008 64 $memory
    put 0x80010 64 0x10000
    put 0x80018 64 "$base"
}

start() {
    put 0x14 8 0
    put 0x08 32 1
    put 0x0c 32 1
    put 0x14 8 0xb
    for ring in 0 1; do
        put 0x16 16 $ring
        at=$((ring * rings))
        devmem $((memory + at + available)) 64 0
        devmem $((memory + at + used)) 64 0
        put 0x20 64 $((base + at))
        put 0x28 64 $((base + at + available))
        put 0x30 64 $((base + at + used))
        put 0x1c 16 1
    done
    put 0x14 8 0xf
}

turn_sending_off() { put 0x16 16 1 && put 0x1c 16 0; }

# Sends zeros in a descriptor with the flags $1. Prints the status and the used index, once either changes.
send() {
    devmem $((memory + rings)) 64 $((base + buffer))
    devmem $((memory + rings + 8)) 64 $(($1 << 32 | 44))
    devmem $((memory + rings + available + 2)) 16 1
    put 0x200 16 1
    for _ in $(seq 20); do
        outcome=$(printf '%x %d' "$(devmem $((bar + 0x14)) 8)" "$(devmem $((memory + rings + used + 2)) 16)")
        [ "$outcome" = 'f 0' ] || break
        sleep 0.1
    done
    echo "$outcome"
}
