# shellcheck shell=sh
# Boots VMs at L0 with as many drives as each transport takes, and with one more.

mkdir -p root/bin root/dev
cp /bin/busybox root/bin
cat >root/init <<'END'
#!/bin/busybox sh
busybox mount -t devtmpfs none /dev
echo "the guest read $(($(busybox cat /dev/vd* | busybox wc -c) / 512)) drives" >/dev/console
busybox reboot -f
END
chmod +x root/init
(cd root && find . | cpio -o -H newc 2>/dev/null) >initrd
truncate -s 512 sector

# vmm DRIVES [FLAG]
vmm() {
    drive='{"drive_id": "d&", "path_on_host": "sector", "is_root_device": false, "is_read_only": true}'
    cat >vm.json <<END
{"boot-source": {"kernel_image_path": "Image", "initrd_path": "initrd",
                 "boot_args": "console=ttyS0 quiet panic=-1 swiotlb=noforce"},
 "machine-config": {"vcpu_count": 1, "mem_size_mib": 256},
 "drives": [$(seq "$1" | sed "s/.*/$drive/" | paste -sd,)]}
END
    shift
    nestvm-vmm --no-api --config-file vm.json "$@" 2>&1
}

vmm 32 --enable-pci
vmm 33 --enable-pci || [ $? = 1 ]
vmm 95
vmm 96 || [ $? = 1 ]
