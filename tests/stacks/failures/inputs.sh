# shellcheck shell=sh
# Gives nestvm-vmm what users would, at L0, and prints what it says.

mkdir -p root/bin root/dev
cp /bin/busybox root/bin
cat >root/init <<'END'
#!/bin/busybox sh
busybox mount -t devtmpfs none /dev
echo "the guest read $(($(busybox wc -c </dev/vda) / 1024)) KiB" >/dev/console
busybox sleep 9999
END
chmod +x root/init
(cd root && find . | cpio -o -H newc 2>/dev/null | gzip -1) >initrd.gz

# vmm IS_READ_ONLY
vmm() {
    cat >vm.json <<END
{"boot-source": {"kernel_image_path": "Image.gz", "initrd_path": "initrd.gz",
                 "boot_args": "console=ttyS0 quiet panic=-1 swiotlb=noforce"},
 "machine-config": {"vcpu_count": 1, "mem_size_mib": 64},
 "drives": [{"drive_id": "d", "path_on_host": "/dev/vda", "is_root_device": false, "is_read_only": $1}]}
END
    exec nestvm-vmm --no-api --config-file vm.json 2>&1
}

refused() { (vmm "$@") || [ $? = 1 ]; }

mke2fs /dev/vda >/dev/null
mount /dev/vda /mnt
refused false
umount /mnt
blockdev --setro /dev/vda
refused false

mode=$(stty -g </dev/console)
vmm true </dev/console >console &
until grep -qs 'guest read' console; do
    kill -0 $!
    sleep 0.1
done
[ "$(stty -g </dev/console)" != "$mode" ]
kill $!
wait $! || cat console
[ "$(stty -g </dev/console)" != "$mode" ] || echo "the terminal is as it was"
