//! Requests for extended attributes.

use std::ffi::CStr;

use fuse_backend_rs::abi::fuse_abi::{GetxattrIn, GetxattrOut, SetxattrIn};
use nestvm_os::xattr;
use rustix::fs::{XattrFlags, getxattr, removexattr, setxattr};
use rustix::io::{Errno, Result};

use crate::descriptors::path_of;
use crate::records::{RESERVED, xattr_names};
use crate::server::Server;
use crate::wire::{Body, put};

/// The host's kernel acts on the other kinds, such as capabilities and ACLs.
fn is_for_guest(name: &[u8]) -> bool {
    name.starts_with(b"user.") && !name.starts_with(RESERVED.as_bytes())
}

fn take_name<'a>(body: &mut Body<'a>) -> Result<&'a CStr> {
    let name = body.text()?;
    (is_for_guest(name.to_bytes()).then_some(name)).ok_or(Errno::NOTSUP)
}

/// A wish for no bytes asks how many there are.
fn answer(wish: GetxattrIn, data: &[u8], reply: &mut Vec<u8>) -> Result<()> {
    let size = data.len().try_into().expect("an attribute is small");
    match wish.size {
        0 => put(reply, GetxattrOut { size, padding: 0 }),
        room if room < size => return Err(Errno::RANGE),
        _ => reply.extend(data),
    }
    Ok(())
}

impl Server {
    pub fn get_xattr(&mut self, node: u64, mut body: Body, reply: &mut Vec<u8>) -> Result<()> {
        let (wish, name) = (body.take()?, take_name(&mut body)?);
        let (file, mut value) = (self.nodes.descriptor(node)?, vec![0; xattr::MAX_BYTES]);
        let get = || getxattr(path_of(&file), name, &mut value[..]);
        let length = self.rights.insist(&[&file], get)?;
        answer(wish, &value[..length], reply)
    }

    pub fn list_xattrs(&mut self, node: u64, wish: GetxattrIn, reply: &mut Vec<u8>) -> Result<()> {
        let names = xattr_names(&*self.nodes.descriptor(node)?)?.into_iter();
        let names = names.filter(|name| is_for_guest(name));
        let list = Vec::from_iter(names.flat_map(|name| name.into_iter().chain([0])));
        answer(wish, &list, reply)
    }

    pub fn set_xattr(&mut self, node: u64, mut body: Body) -> Result<()> {
        let (SetxattrIn { size, flags }, name) = (body.take()?, take_name(&mut body)?);
        let (value, file) = (body.bytes(size as usize)?, self.will_change(node)?);
        let flags = XattrFlags::from_bits_retain(flags);
        (self.rights).insist(&[&file], || setxattr(path_of(&file), name, value, flags))
    }

    pub fn remove_xattr(&mut self, node: u64, mut body: Body) -> Result<()> {
        let (name, file) = (take_name(&mut body)?, self.will_change(node)?);
        (self.rights).insist(&[&file], || removexattr(path_of(&file), name))
    }
}
