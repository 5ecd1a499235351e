//! Flash-attention forward for AMD Radeon GPUs.
