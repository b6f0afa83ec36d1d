//! Which shared libraries this process has.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Those whose file names begin with `prefix`, in the order in which they were loaded. Wheels rename
/// the libraries that they bring, so asking the loader for a name would miss some.
pub fn libraries_named(prefix: &str) -> Vec<PathBuf> {
    type Search<'a> = (&'a str, Vec<PathBuf>);
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader gives a name, and the search that we gave it.
        let (name, (prefix, found)) =
            unsafe { (CStr::from_ptr((*info).dlpi_name), &mut *data.cast::<Search>()) };
        let path = Path::new(OsStr::from_bytes(name.to_bytes()));
        if path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes())) {
            found.push(path.into());
        }
        0
    }
    let mut search: Search = (prefix, Vec::new());
    // SAFETY: the search outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}
