//! Some crates' decoders panic on a damaged file, which is bad input like any other.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use anyhow::{Result, anyhow};

thread_local!(static IS_DECODING: Cell<bool> = const { Cell::new(false) });

/// A panic in `decode` prints nothing, and becomes an error.
pub fn decoded<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() {
                report(panic);
            }
        }));
    });
    let was_decoding = IS_DECODING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(decode));
    IS_DECODING.set(was_decoding);
    outcome.unwrap_or_else(|_| Err(anyhow!("it is damaged; save it again")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_is_an_error() {
        let error = super::decoded::<()>(|| panic!("past the end")).unwrap_err();
        assert!(error.to_string().contains("damaged"));
    }
}
