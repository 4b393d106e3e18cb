//! Search, racing, finals, journal and replay for kernel tuning.
