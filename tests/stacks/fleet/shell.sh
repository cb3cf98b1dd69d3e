#!/bin/sh
# Process 1 of a guest that does as the console says.
export PATH=/bin
mount -t devtmpfs none /dev
mount -t proc none /proc
mount -t sysfs none /sys
stty -echo
echo ready
while read -r command; do
    eval "$command"
done
