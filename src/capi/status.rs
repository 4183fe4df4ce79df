//! Errors as a code, and a message that the calling thread keeps.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;

use super::types::*;
use crate::{Error, ErrorKind};

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

pub fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

pub fn status_of(work: impl FnOnce() -> Result<()>) -> trainer_status {
    let (status, message) = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return TRAINER_OK,
        Err(_) => (TRAINER_INTERNAL, "internal error".to_owned()),
        Ok(Err(error)) => match error.downcast_ref().map(Error::kind) {
            None | Some(ErrorKind::Invalid) => (TRAINER_INVALID, error.to_string()),
            Some(ErrorKind::Memory) => (TRAINER_NO_MEMORY, error.to_string()),
            Some(ErrorKind::Diverged) => (TRAINER_DIVERGED, error.to_string()),
            Some(ErrorKind::Device) => (TRAINER_NO_DEVICE, error.to_string()),
            Some(ErrorKind::Cancelled) => (TRAINER_CANCELLED, error.to_string()),
            Some(ErrorKind::Internal) => (TRAINER_INTERNAL, error.to_string()),
        },
    };
    // A thread that is ending has nowhere to keep it.
    let _ = MESSAGE.try_with(|kept| kept.replace(c_text(&message)));
    status
}

/// The message of this thread's latest failure, in UTF-8. It holds until the next one.
#[unsafe(no_mangle)]
pub extern "C" fn trainer_last_error() -> *const c_char {
    MESSAGE
        .try_with(|kept| kept.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}
