//! The few MPI calls that training makes, in a library that is loaded as the program runs.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};

/// An address in Open MPI and the standard ABI, and an `int` in MPICH. Every call here has its arguments
/// in registers or in slots of this size, so one type serves for both.
type Handle = usize;

type Reduce = unsafe extern "C" fn(usize, *mut c_void, c_int, Handle, Handle, Handle) -> c_int;
type Ask = unsafe extern "C" fn(Handle, *mut c_int) -> c_int;

/// What differs between the three binary interfaces.
struct Constants {
    world: Handle,
    float: Handle,
    double: Handle,
    sum: Handle,
    errors_return: Handle,
    in_place: usize,
    thread_serialized: c_int,
}

const MPICH: Constants = Constants {
    world: 0x4400_0000,
    float: 0x4c00_040a,
    double: 0x4c00_080b,
    sum: 0x5800_0003,
    errors_return: 0x5400_0001,
    in_place: usize::MAX,
    thread_serialized: 2,
};

const STANDARD: Constants = Constants {
    world: 0x101,
    float: 0x210,
    double: 0x214,
    sum: 0x21,
    errors_return: 0x143,
    in_place: 1,
    thread_serialized: 2048,
};

pub struct Mpi {
    library: Library,
    constants: Constants,
    /// MPI takes one call at a time.
    reduce: Mutex<Reduce>,
}

impl Mpi {
    pub fn load(path: &Path) -> Result<Self> {
        let library = Library::open(path)?;
        // Safety: each type is that of the symbol in the MPI standard.
        let (reduce, version) = unsafe {
            (
                library.symbol::<Reduce>("MPI_Allreduce")?,
                library.symbol::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>(
                    "MPI_Abi_get_version",
                ),
            )
        };
        let (mut major, mut minor) = (-1, -1);
        if let Ok(version) = version {
            // It may be called before MPI starts, and gives −1 in a library with an interface of its own.
            unsafe { version(&mut major, &mut minor) };
        }
        let address = |name| {
            unsafe { library.symbol::<*const c_void>(name) }.map(<*const _>::expose_provenance)
        };
        let constants = match address("ompi_mpi_comm_world") {
            _ if major > 0 => STANDARD,
            Err(_) => MPICH,
            Ok(world) => Constants {
                world,
                float: address("ompi_mpi_float")?,
                double: address("ompi_mpi_double")?,
                sum: address("ompi_mpi_op_sum")?,
                errors_return: address("ompi_mpi_errors_return")?,
                in_place: 1,
                thread_serialized: 2,
            },
        };
        Ok(Self {
            library,
            constants,
            reduce: reduce.into(),
        })
    }

    /// Gives this process's rank, and the number of ranks. It is called once.
    pub fn start(&self) -> Result<[usize; 2]> {
        type Start = unsafe extern "C" fn(*mut c_int, *mut c_void, c_int, *mut c_int) -> c_int;
        type SetHandler = unsafe extern "C" fn(Handle, Handle) -> c_int;
        let (world, library) = (self.constants.world, &self.library);
        let [mut granted, mut index, mut count] = [0; 3];
        // Safety: the types are the standard's, and MPI allows null for a program's arguments.
        unsafe {
            let start = library.symbol::<Start>("MPI_Init_thread")?;
            check(start(
                null_mut(),
                null_mut(),
                self.constants.thread_serialized,
                &mut granted,
            ))?;
            check(library.symbol::<SetHandler>("MPI_Comm_set_errhandler")?(
                world,
                self.constants.errors_return,
            ))?;
            check(library.symbol::<Ask>("MPI_Comm_rank")?(world, &mut index))?;
            check(library.symbol::<Ask>("MPI_Comm_size")?(world, &mut count))?;
        }
        Ok([index as usize, count as usize])
    }

    pub fn sum_floats(&self, values: &mut [f32]) -> Result<()> {
        self.sum(values, self.constants.float)
    }

    pub fn sum_doubles(&self, values: &mut [f64]) -> Result<()> {
        self.sum(values, self.constants.double)
    }

    /// `kind` is MPI's name for `T`.
    fn sum<T>(&self, values: &mut [T], kind: Handle) -> Result<()> {
        let reduce = self.reduce.lock().unwrap_or_else(PoisonError::into_inner);
        let Constants {
            in_place,
            sum,
            world,
            ..
        } = self.constants;
        // A count is an `int`.
        for part in values.chunks_mut(1 << 28) {
            check(unsafe {
                reduce(
                    in_place,
                    part.as_mut_ptr().cast(),
                    part.len() as c_int,
                    kind,
                    sum,
                    world,
                )
            })
            .context("another rank has stopped, or cannot be reached")?;
        }
        Ok(())
    }

    /// No other call may follow it.
    pub fn finish(&self) -> Result<()> {
        check(unsafe {
            self.library
                .symbol::<unsafe extern "C" fn() -> c_int>("MPI_Finalize")?()
        })
    }

    /// Ends every rank, this one too.
    pub fn abort(&self, status: c_int) -> Result<()> {
        type Abort = unsafe extern "C" fn(Handle, c_int) -> c_int;
        check(unsafe { self.library.symbol::<Abort>("MPI_Abort")?(self.constants.world, status) })
    }
}

fn check(code: c_int) -> Result<()> {
    ensure!(code == 0, "MPI gave the error {code}");
    Ok(())
}

#[cfg(all(feature = "mpi", unix))]
struct Library(&'static libloading::os::unix::Library);

#[cfg(all(feature = "mpi", unix))]
impl Library {
    fn open(path: &Path) -> Result<Self> {
        use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
        // Open MPI's plug-ins look for its symbols among the program's own.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)? };
        // It is never unloaded, since it leaves functions to be called at exit.
        Ok(Self(Box::leak(library.into())))
    }

    /// Safety: `T` is a pointer to what the library has under that name.
    unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T> {
        Ok(*unsafe { self.0.get::<T>(name.as_bytes())? })
    }
}

#[cfg(not(all(feature = "mpi", unix)))]
enum Library {}

#[cfg(not(all(feature = "mpi", unix)))]
impl Library {
    fn open(_: &Path) -> Result<Self> {
        anyhow::bail!("this build has no MPI, which needs the feature `mpi` and a Unix system")
    }

    /// Safety: there is no library to call it on.
    unsafe fn symbol<T: Copy>(&self, _: &str) -> Result<T> {
        match *self {}
    }
}
