//! Source text to something that the driver loads.

use std::ffi::{CString, c_char};
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use unpad::Result;
use unpad_model::refuse;

use super::libraries::Nvrtc;
use crate::kernel::Module;

fn check(status: nvrtcResult) -> Result<()> {
    if status != nvrtcResult::NVRTC_SUCCESS {
        refuse!(Device, "NVRTC failed with {status:?}.");
    }
    Ok(())
}

struct Program<'a>(&'a Nvrtc, nvrtcProgram);

impl Program<'_> {
    /// One of the program's results, through its pair of functions.
    fn fetch(
        &self,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        copy: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is alive.
        check(unsafe { size(self.1, &mut len) })?;
        let mut bytes = vec![0; len];
        // SAFETY: the buffer has the size that was asked for.
        check(unsafe { copy(self.1, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is alive, and not used again.
        unsafe { (self.0.nvrtcDestroyProgram)(&mut self.1) };
    }
}

/// A compiled module.
pub(crate) struct Image {
    pub bytes: Vec<u8>,
    /// Warnings, and whatever `options` asked for.
    #[cfg_attr(not(test), expect(dead_code))]
    pub log: String,
}

impl Nvrtc {
    /// Compiles for a device of compute capability `capability / 10`.
    ///
    /// Machine code loads under any driver of the same major version, where PTX needs one as new as NVRTC.
    /// So PTX is only for a device that is newer than NVRTC.
    pub fn compile(&self, module: &Module, capability: i32, options: &[&str]) -> Result<Image> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        check(unsafe { (self.nvrtcGetNumSupportedArchs)(&mut count) })?;
        let mut known = vec![0; count as usize];
        // SAFETY: it writes `count` integers.
        check(unsafe { (self.nvrtcGetSupportedArchs)(known.as_mut_ptr()) })?;
        let Some(target) = known.into_iter().filter(|target| (70..=capability).contains(target)).max() else {
            refuse!(Device, "the GPU is sm_{capability}, which is too old for unpad or for this NVRTC.");
        };
        let architecture = format!("-arch={}_{target}", if target == capability { "sm" } else { "compute" });

        let text = |text: &str| CString::new(text).expect("our own text has no NUL");
        let (source, name) = (text(&module.source), c"unpad.cu");
        let options = Vec::from_iter([&architecture, "-std=c++17"].iter().chain(options).map(|option| text(option)));
        let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        let mut handle = null_mut();
        // SAFETY: both strings end in NUL and outlive the program, which has no headers.
        check(unsafe { (self.nvrtcCreateProgram)(&mut handle, source.as_ptr(), name.as_ptr(), 0, null(), null()) })?;
        let program = Program(self, handle);
        // SAFETY: the count is that of the options, whose strings are still alive.
        let status = unsafe { (self.nvrtcCompileProgram)(handle, options.len() as i32, options.as_ptr()) };
        let log = program.fetch(self.nvrtcGetProgramLogSize, self.nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        if status != nvrtcResult::NVRTC_SUCCESS {
            refuse!(Device, "NVRTC cannot compile the kernels {:?} ({status:?}):\n{log}", module.entries);
        }
        let bytes = if target == capability {
            program.fetch(self.nvrtcGetCUBINSize, self.nvrtcGetCUBIN)?
        } else {
            program.fetch(self.nvrtcGetPTXSize, self.nvrtcGetPTX)?
        };
        Ok(Image { bytes, log })
    }
}
