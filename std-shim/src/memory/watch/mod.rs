//! Learns from userfaultfd when registered memory is unmapped.
