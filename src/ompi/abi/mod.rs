//! Open MPI's structures and symbols, which are declared here and probed at run time.

pub mod component;
pub mod convertor;
#[cfg(test)]
#[allow(dead_code, reason = "the suite passes them to a C compiler")]
mod facts;
pub mod host;
pub mod layout;
pub mod libmpi;
pub mod object;
pub mod pml_layout;
