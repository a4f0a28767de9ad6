//! Races Cambric against UCX and libfabric.
