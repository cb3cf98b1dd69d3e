//! Tiny kernels in every packaging, for tests.

use std::io::Read;

use flate2::{Compression, read::GzEncoder};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

/// An 8 KiB kernel whose header branches to its last word.
pub fn image(size_in_memory: u64) -> Vec<u8> {
    let mut image: Vec<u8> = (0..4096_u16).flat_map(u16::to_le_bytes).collect();
    image[..64].fill(0);
    image[4..8].copy_from_slice(&0x1400_07fe_u32.to_le_bytes());
    image[16..24].copy_from_slice(&size_in_memory.to_le_bytes());
    image[56..60].copy_from_slice(b"ARM\x64");
    image
}

pub fn with_efi_stub(mut image: Vec<u8>) -> Vec<u8> {
    image[..8].copy_from_slice(b"MZ\0\0\0\0\0\0");
    image[60] = 64;
    image[64..128].fill(0);
    image[64..72].copy_from_slice(b"PE\0\0\x64\xaa\x01\0");
    image[104..112].copy_from_slice(&[0, 0x10, 0, 0, 0, 0x10, 0, 0]);
    image
}

pub fn gzip(data: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    let mut encoder = GzEncoder::new(data, Compression::fast());
    encoder.read_to_end(&mut packed).unwrap();
    packed
}

pub fn zboot(method: &str, payload: &[u8]) -> Vec<u8> {
    let len = u32::try_from(payload.len()).unwrap().to_le_bytes();
    let mut file = [
        b"MZ\0\0zimg\x40\0\0\0",
        &len[..],
        &[0; 8],
        method.as_bytes(),
    ]
    .concat();
    file.resize(64, 0);
    [&file, payload, b"trailer"].concat()
}

type Packaging = fn(&[u8]) -> Vec<u8>;

/// Raw, EFI zboot with gzip and with zstd, and gzip.
pub const PACKAGINGS: [Packaging; 4] = [
    <[u8]>::to_vec,
    |image| zboot("gzip", &gzip(image)),
    |image| zboot("zstd22", &compress_to_vec(image, CompressionLevel::Fastest)),
    gzip,
];
